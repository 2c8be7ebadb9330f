command: [python, train.py]
np: 4
elastic:
  discovery_script: cat /srv/training/hosts
  min_np: 2
  max_np: 16
  slots_per_host: 2
  timeout: 5m
  reset_limit: 10
  cooldown_range: [10s, 5m]
software: {venv: /srv/training/venv}
connect: {via: command, command: "kubectl exec -i {host} --"}
