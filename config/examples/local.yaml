# yaml-language-server: $schema=../job.schema.json
# Two ranks on this machine:  hvdrun config/examples/local.yaml
command: python train.py
np: 2
workdir: ../../examples/pytorch
