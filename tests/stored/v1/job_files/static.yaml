version: 1
name: resnet
command: python train.py --title "two words"
np: 12
hosts:
  - gpu[01-02]:4
  - {name: spare, slots: 2, user: trainer, port: 2222, gpus: [6, 7]}
  - extra
slots_per_host: 2
oversubscribe: false
bind: true
workdir: /srv/training
env: {NCCL_DEBUG: WARN, SEED: 0123}
torch_env: true
software: {conda: training, expect: constraints.txt}
connect:
  via: ssh
  port: 2200
  identity_file: /srv/keys/id_ed25519
  remote_hvdrun: /opt/hvdrun/bin/hvdrun
  start_timeout: 2m
network: {interfaces: [ib0, 10.1.0.0/16], port_range: 20000-20100}
output: {directory: logs, timestamps: true, prefix: false, ranks: [0, 4-7]}
restarts: 3
grace_period: 90s
failure_timeout: 1500ms
controller: gloo
params:
  fusion_threshold_mb: 32
  cycle_time_ms: 2.5
  cache_capacity: 2048
  hierarchical_allreduce: true
  hierarchical_allgather: true
  torus_allreduce: false
autotune:
  enabled: true
  log_file: /srv/training/autotune.csv
  warmup_samples: 5
  steps_per_sample: 20
  bayes_opt_max_samples: 50
  gaussian_process_noise: 0.9
timeline: {filename: /srv/training/timeline.json, mark_cycles: true}
stall_check: {enabled: true, warning_time_seconds: 120, shutdown_time_seconds: 240}
library_options:
  mpi_threads_disable: true
  num_nccl_streams: 2
  thread_affinity: 1
  gloo_timeout_seconds: 60
logging: {level: WARNING, with_timestamp: true}
