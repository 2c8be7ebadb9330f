# An elastic job, which starts once it has 4 slots.
version: 1
command: ["python", "train.py"]
np: 4
elastic:
  discovery_script: "cat /srv/training/hosts"
  min_np: 2
  max_np: 16
  slots_per_host: 2
  timeout: 300
  reset_limit: 10
  cooldown_range: [10, 300]
workdir: "/srv/jobs"
software:
  venv: "/srv/training/venv"
connect:
  via: command
  command: ["kubectl", "exec", "-i", "{host}", "--"]
  start_timeout: 30
grace_period: 30
failure_timeout: 30
