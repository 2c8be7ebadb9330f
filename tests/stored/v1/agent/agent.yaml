version: 1
listen: 127.0.0.1:0
credentials: credentials/hosts/localhost.pem
slots: 3
gpus: []
users: [alice]
drain_timeout: 10m
allow_root: true
