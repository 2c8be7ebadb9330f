# 6 ranks:
#  HOST   RANKS
#  node1  0-1
#  node2  2-5
version: 1
command: ["python", "train.py"]
hosts:
  - {name: "node1", slots: 2}
  - {name: "node2", slots: 4}
workdir: "/srv/jobs"
connect:
  via: agent
  port: 7431
  credentials: "/srv/keys/user.pem"
  start_timeout: 30
grace_period: 30
failure_timeout: 30
