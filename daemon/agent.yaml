# A standing agent's configuration: hvdrun agent --config /etc/hvdrun/agent.yaml
version: 1
listen: ":7430"            # Every address. Or one, as in 10.1.0.5:7430.
credentials: host.pem      # This host's file from `hvdrun credentials`, relative to this one.
drain_timeout: 10m         # After SIGTERM, how long jobs may go on before they are asked to stop.
# slots: 8                 # Default: one for each GPU, else one for each core.
# gpus: [0, 1, 2, 3]       # Default: all.
# users: [alice, bob]      # Default: everyone with a user's certificate from the authority.
# metrics: ":9401"         # Serves Prometheus metrics there. Default: nowhere.
