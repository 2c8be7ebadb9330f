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
from horovod._cluster.tunnel import Channel, Message, Ticket
from horovod.runner import _executable


class Listener(Protocol):
    def wants_agent(self, host: str) -> None:
        """The launcher waits for run_agent() on that host."""

    def called(self, channel: Channel, introduction: Message) -> None:
        """Someone other than an agent has called."""

    def hung_up(self, channel: Channel, last_words: Message | None) -> None:
        """That call has ended, as it does with the caller's second message."""


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        # Not by resolving: a machine's own name often means loopback only on that machine.
        return address == "localhost"


def _in_background(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, name="hvdrun-switchboard", daemon=True).start()


class Switchboard:
    """`address` is the one at which the engine reaches the driver. `post` calls the listener."""

    def __init__(self, address: str, listener: Listener, post: Callable[..., None]) -> None:
        self._listener, self._post = listener, post
        self._requests: dict[str, socket.socket] = {}
        self._calls, theirs = tunnel.socket_pair(socket.SOCK_SEQPACKET)
        address = address.strip("[]")
        loopback = _is_loopback(address)
        with theirs:
            self._process = tunnel.start("listen", "loopback" if loopback else "any", theirs)
        key = self._calls.recv(4096).decode()
        if not key:
            self._calls.close()
            raise OSError(f"cannot listen for the workers: {self._process.communicate()[1]}")
        self.ticket = Ticket(key, "127.0.0.1" if loopback else address)
        self._name = f"hvdrun-driver-{secrets.token_hex(12)}"
        self._local = socket.socket(socket.AF_UNIX)
        self._local.setblocking(True)
        self._local.bind(f"\0{self._name}")
        self._local.listen(socket.SOMAXCONN)
        _in_background(self._take_calls)
        _in_background(self._take_requests)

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
        """Ends every call."""
        self._process.kill()
        self._process.communicate()
        with contextlib.suppress(OSError):
            self._local.shutdown(socket.SHUT_RDWR)
        for host in list(self._requests):
            self.refuse(host, "the driver has stopped")

    def _take_requests(self) -> None:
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
        self._post(self._listener.wants_agent, host)

    def _take_calls(self) -> None:
        with self._calls:
            while True:
                data, descriptors, _, _ = socket.recv_fds(self._calls, 1, 1)
                if not data:
                    return
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                    _in_background(self._answer, socket.socket(fileno=descriptor))

    def _answer(self, connection: socket.socket) -> None:
        with connection:
            connection.setblocking(True)
            channel = Channel(connection)
            introduction = channel.receive()
            if introduction is None:
                return
            channel.send()  # The caller now knows that it is through.
            if "agent" in introduction:
                return self._put_through(introduction["agent"], connection)
            self._post(self._listener.called, channel, introduction)
            self._post(self._listener.hung_up, channel, channel.receive())

    def _put_through(self, host: str, connection: socket.socket) -> None:
        request = self._requests.pop(host, None)
        if request is not None:
            with request, contextlib.suppress(OSError):
                socket.send_fds(request, [b"."], [connection.fileno()])
