command: [python, train.py]
hostfile: hosts.txt
connect: {credentials: /srv/keys/user.pem, port: 7431}
