"""Connections from an engine's tasks and actors to the driver, and the agents that use them."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from horovod.runner import _executable

Message = dict[str, Any]

PARAMETER = "HVDRUN_TUNNEL"
# The launcher has one command for all hosts, but only each host knows where its files are. The
# word after these is the driver's interpreter, which gives way to the host's.
WORKER_WRAPPER = ("/bin/sh", "-c", 'cd "$HVDRUN_DIRECTORY" && exec "$HVDRUN_PYTHON" "$@"')


class Endpoint(NamedTuple):
    """How to connect to the driver. `key` is a secret, so no command line may have it."""

    key: str
    address: str

    def __repr__(self) -> str:  # Ray and Spark log arguments.
        return f"Endpoint(address={self.address!r})"


class Channel:
    """Messages over a socket. It never reads ahead, so the socket can go on to another use."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, **message: Any) -> None:
        """Ignores a lost peer, which receive() reports."""
        data = json.dumps(message).encode()
        with contextlib.suppress(OSError):
            self.socket.sendall(len(data).to_bytes(4, "big") + data, socket.MSG_NOSIGNAL)

    def receive(self) -> Message | None:
        """Returns None once either end has disconnected."""
        try:
            message: Message = json.loads(self._read(int.from_bytes(self._read(4), "big")))
        except (OSError, EOFError):
            return None
        return message

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            piece = self.socket.recv(size - len(data))
            if not piece:
                raise EOFError
            data += piece
        return data


def start(role: str, parameter: str, connection: socket.socket) -> subprocess.Popen[str]:
    """Starts one of agent/tunnel.h's commands, where no signal for this process group finds it."""
    return subprocess.Popen(
        [_executable.find(), f"--internal-tunnel-{role}"],
        env={PARAMETER: parameter},
        stdin=connection.fileno(),
        stdout=connection.fileno(),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def socket_pair(kind: int = socket.SOCK_STREAM) -> tuple[socket.socket, socket.socket]:
    """Blocking sockets, whatever socket.setdefaulttimeout() was told."""
    ours, theirs = socket.socketpair(socket.AF_UNIX, kind)
    ours.setblocking(True)
    theirs.setblocking(True)
    return ours, theirs


@contextlib.contextmanager
def connect(endpoint: Endpoint, **hello: Any) -> Iterator[Channel]:
    """A channel to the driver, which ends with this block or this process."""
    failure = f"{socket.gethostname()} cannot connect to the driver at {endpoint.address}"
    try:
        found = socket.getaddrinfo(endpoint.address, None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise ConnectionError(f"{failure}: {error}") from None
    ours, theirs = socket_pair()
    with theirs:
        process = start("call", endpoint.key + ",".join(str(each[4][0]) for each in found), theirs)
    with process, ours:
        try:
            channel = Channel(ours)
            channel.send(**hello)
            if channel.receive() is None:
                why = process.communicate()[1].strip() or "it hung up"
                raise ConnectionError(f"{failure}: {why}")
            yield channel
        finally:
            process.kill()


def run_agent(endpoint: Endpoint, host: str, python: str, environment: Mapping[str, str]) -> None:
    """Serves the launcher as `host` until it disconnects, as sshd would: by giving it a shell."""
    path = f"{environment.get('PATH', os.defpath)}:{os.path.dirname(_executable.find())}"
    own = {"PATH": path, "HVDRUN_PYTHON": python, "HVDRUN_DIRECTORY": os.getcwd()}
    with connect(endpoint, agent=host) as channel:
        # The agent gets a session of its own, because it takes a signal as the end of the job.
        agent = subprocess.Popen(
            ["/bin/sh"],
            env={**environment, **own},
            stdin=channel.socket.fileno(),
            stdout=channel.socket.fileno(),
            start_new_session=True,
        )
        agent.wait()
