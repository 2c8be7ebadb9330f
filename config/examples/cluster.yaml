# yaml-language-server: $schema=../job.schema.json
# Three hosts through ssh. See what it resolves to:  hvdrun config/examples/cluster.yaml --dry-run
version: 1
name: resnet
command: python train.py --epochs 90
hosts:
  - gpu[01-02]:8
  - {name: spare, user: me, port: 2222, gpus: [4, 5, 6, 7]}
workdir: .
env: {NCCL_DEBUG: WARN}
software: {conda: training, expect: environment.yml}
connect: {identity_file: ~/.ssh/id_ed25519, start_timeout: 2m}
network: {interfaces: [ib0, 10.1.0.0/16], port_range: 20000-20100}
output: {directory: logs, timestamps: true}
grace_period: 90s
params: {fusion_threshold_mb: 64}
