# yaml-language-server: $schema=../job.schema.json
# The pods of a StatefulSet, one rank for each GPU, with no sshd in them.
command: python train.py
hosts: trainer-[0-3]
workdir: /workspace
connect:
  command: kubectl exec -i --namespace training {host} --
  start_timeout: 5m
