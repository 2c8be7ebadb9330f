"""The driver's end of the tunnels. It pairs the launcher's requests for hosts with their agents."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import secrets
import shlex
import socket
import struct
import threading
from typing import Any, Callable, Protocol

from horovod._cluster import tunnel
from horovod._cluster.tunnel import Channel, Endpoint, Message
from horovod.runner import _executable


class Listener(Protocol):
    def agent_requested(self, host: str) -> None:
        """The launcher waits for run_agent() on that host."""

    def connected(self, channel: Channel, hello: Message) -> None:
        """A task or a proxy worker has connected, and sent its first message."""

    def disconnected(self, channel: Channel, last_message: Message | None) -> None:
        """That connection has ended, as it does with the peer's second message."""


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        # Not by resolving: a machine's own name often means loopback only on that machine.
        return address == "localhost"


def _in_background(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, name="hvdrun-acceptor", daemon=True).start()


class Acceptor:
    """`address` is the one at which the engine reaches the driver. `post` calls the listener."""

    def __init__(self, address: str, listener: Listener, post: Callable[..., None]) -> None:
        self._listener, self._post = listener, post
        self._requests: dict[str, socket.socket] = {}
        self._incoming, theirs = tunnel.socket_pair(socket.SOCK_SEQPACKET)
        address = address.strip("[]")
        loopback = _is_loopback(address)
        with theirs:
            self._process = tunnel.start("listen", "loopback" if loopback else "any", theirs)
        key = self._incoming.recv(4096).decode()
        if not key:
            self._incoming.close()
            raise OSError(f"cannot listen for the workers: {self._process.communicate()[1]}")
        self.endpoint = Endpoint(key, "127.0.0.1" if loopback else address)
        self._name = f"hvdrun-driver-{secrets.token_hex(12)}"
        self._local = socket.socket(socket.AF_UNIX)
        self._local.setblocking(True)
        self._local.bind(f"\0{self._name}")
        self._local.listen(socket.SOMAXCONN)
        _in_background(self._accept_connections)
        _in_background(self._accept_requests)

    def remote_command(self) -> str:
        """What the launcher runs in place of ssh."""
        script = f'{tunnel.PARAMETER}="{self._name} $1" exec "$0" --internal-tunnel-reach'
        return shlex.join(["/bin/sh", "-c", script, _executable.find(), "{host}"])

    def refuse(self, host: str, why: str) -> None:
        """Tells the launcher, if it still waits for that host, that no agent will come."""
        request = self._requests.pop(host, None)
        if request is not None:
            with request, contextlib.suppress(OSError):
                request.sendall(why.encode(errors="replace"), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        """Ends every connection."""
        self._process.kill()
        self._process.communicate()
        with contextlib.suppress(OSError):
            self._local.shutdown(socket.SHUT_RDWR)
        for host in list(self._requests):
            self.refuse(host, "the driver has stopped")

    def _accept_requests(self) -> None:
        with self._local, contextlib.suppress(OSError):
            while True:
                _in_background(self._read_request, self._local.accept()[0])

    def _read_request(self, request: socket.socket) -> None:
        # Any user of this machine can connect to an abstract socket.
        peer = request.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
        host = ""
        if struct.unpack("iII", peer)[1] == os.geteuid():
            with contextlib.suppress(OSError), request.makefile() as lines:
                host = lines.readline().strip()
        if not host:
            return request.close()
        self.refuse(host, "the launcher has asked again")
        self._requests[host] = request
        self._post(self._listener.agent_requested, host)

    def _accept_connections(self) -> None:
        with self._incoming:
            while True:
                data, descriptors, _, _ = socket.recv_fds(self._incoming, 1, 1)
                if not data:
                    return
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                    _in_background(self._serve, socket.socket(fileno=descriptor))

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            connection.setblocking(True)
            channel = Channel(connection)
            hello = channel.receive()
            if hello is None:
                return
            channel.send()  # This tells the peer that it is connected.
            if "agent" in hello:
                return self._pass_to_launcher(hello["agent"], connection)
            self._post(self._listener.connected, channel, hello)
            self._post(self._listener.disconnected, channel, channel.receive())

    def _pass_to_launcher(self, host: str, connection: socket.socket) -> None:
        request = self._requests.pop(host, None)
        if request is not None:
            with request, contextlib.suppress(OSError):
                socket.send_fds(request, [b"."], [connection.fileno()])
