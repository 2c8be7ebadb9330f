# Starts on 16 slots, grows to 32, and goes on for as long as 8 remain.
version: 1
command: python train.py
np: 16
elastic:
  discovery_script: cat /etc/cluster/hosts
  min_np: 8
  max_np: 32
  slots_per_host: 8
  timeout: 10m
  cooldown_range: [1m, 30m]
stall_check:
  shutdown_time_seconds: 300
