"""A Ray cluster on test hosts, from which nothing else can be reached.

The head is on host1, and so is a driver that runs the functions that the tests send it. As a
program, this file is that driver or a node.
"""

import multiprocessing
import os
import secrets
import signal
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

_CLUSTER_MODE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


class RayCluster:
    def __init__(self, hosts):
        self.hosts = hosts
        self.address = f"{hosts.address('host1')}:6379"
        # Not under pytest's own, whose path is too long for Ray's sockets.
        self._folder = tempfile.TemporaryDirectory(prefix="ray")
        # Even with usage statistics off, a head without this file asks clouds' metadata services.
        Path(self._folder.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        self.env = {
            # Ray Client's proxy forks while it serves, and gRPC's fork handlers then sometimes end
            # the child before its exec: https://github.com/ray-project/ray/issues/63202.
            "GRPC_ENABLE_FORK_SUPPORT": "0",
            "HOME": self._folder.name,
            "PYTHONPATH": os.pathsep.join(
                map(str, [Path(__file__).parent, Path(__file__).parents[1]])
            ),
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": self._folder.name,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Or Ray looks for its own address by the route to a public name server.
            _CLUSTER_MODE: "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        self._driver = None

    def start(self):
        head = ["--head", "--include-dashboard=false", "--no-monitor"]
        self._start_node("host1", *head, "--ray-client-server-port=10001")
        self.start_second_node()
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            words = [
                sys.executable,
                __file__,
                "driver",
                theirs.fileno(),
                self.hosts.address("host1"),
            ]
            options = {"env": self.env, "pass_fds": [theirs.fileno()]}
            self._driver = self.hosts.start_daemon(words, "host1", **options)

    def start_second_node(self):
        self._start_node("host2", f"--address={self.address}")

    def kill_second_node(self):
        self.hosts.kill("host2")

    def processes(self):
        return self.hosts.processes("host1") + self.hosts.processes("host2")

    def begin(self, function, *arguments):
        self._pipe.send_bytes(cloudpickle.dumps((function, arguments)))

    def has_ended(self):
        return self._pipe.poll()

    def finish(self, timeout=200):
        """What the function has returned. If it has raised, this fails with its traceback."""
        assert self._pipe.poll(timeout), f"no end after {timeout} s: {self._driver.so_far()}"
        returned, value = cloudpickle.loads(self._pipe.recv_bytes())
        assert returned, f"{value}\n{self._driver.so_far()}"
        return value

    def run(self, function, *arguments):
        self.begin(function, *arguments)
        return self.finish()

    def interrupt(self):
        self._driver.process.send_signal(signal.SIGINT)

    def close(self):
        self.hosts.close()
        self._folder.cleanup()

    def _start_node(self, host, *options):
        # Ray only hands out the GPUs' numbers, so they need not exist.
        size = ["--num-cpus=2", "--num-gpus=2", "--object-store-memory=100000000"]
        words = [sys.executable, __file__, "node", self.hosts.address(host)]
        env = {**self.env, "RAY_ADDRESS": None, _CLUSTER_MODE: None, "PYTHONUNBUFFERED": "1"}
        node = self.hosts.start_daemon([*words, *size, *options], host, env=env)
        node.wait_for("Ray runtime started", timeout=200)


def _be_node(address, *options):
    from ray._private import services
    from ray.scripts.scripts import cli

    # `ray start` itself needs the cluster mode, in which it looks even when it is told the address.
    services.node_ip_address_from_perspective = lambda *_: address
    os.environ[_CLUSTER_MODE] = "0"
    cli(["start", "--block", "--disable-usage-stats", f"--node-ip-address={address}", *options])


def _drive(descriptor, address):
    import ray

    pipe = Connection(int(descriptor))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ray.init(_node_ip_address=address)
    while True:
        request = pipe.recv_bytes()
        try:
            function, arguments = cloudpickle.loads(request)
            outcome = True, function(*arguments)
        except BaseException:
            outcome = False, traceback.format_exc()
        pipe.send_bytes(cloudpickle.dumps(outcome))


if __name__ == "__main__":
    {"node": _be_node, "driver": _drive}[sys.argv[1]](*sys.argv[2:])
