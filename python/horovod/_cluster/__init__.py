"""What Ray and Spark share: a job whose agents the engine starts, on machines that it chooses.

The launcher still places, joins and watches the workers. It takes the engine for a kind of ssh:

    hvdrun ── reach ── listen ═══ TLS ═══ call ── agent ── workers
                └ driver ┘                  └ task or actor ┘

`reach`, `listen` and `call` are the processes of agent/tunnel.h. Python only introduces them.
"""
