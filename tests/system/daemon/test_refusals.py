"""Who is turned away, with what words, and that a running job notices nothing."""

import contextlib
import re
import socket
import ssl
import sys
import threading

import pytest
from support import hvdrun
from support.agents import Agent, Authority

# Reduces until a file appears. It then adds a process set, whose ranks connect afresh.
WORKER = """
import os, sys, time, numpy as np, horovod.numpy as hvd
hvd.init(process_sets="dynamic")
print("ready", os.getpid(), flush=True)
while not hvd.allreduce(np.array([int(os.path.exists(sys.argv[1]))]), op=hvd.Sum)[0]:
    assert (hvd.allreduce(np.ones(5000), op=hvd.Sum) == hvd.size()).all()
    time.sleep(0.01)
pair = hvd.add_process_set([0, 2])
if pair.included():
    print(hvd.allreduce(np.ones(5000), op=hvd.Sum, process_set=pair).sum())
"""

# Calls a rank's port as a rank of some other job would: a nonce, then a claim with a wrong proof.
STRANGER = """
import os, socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), timeout=60) as call:
    call.sendall(os.urandom(16))
    stream = call.makefile("rb")
    assert len(stream.read(32)) == 32
    call.sendall(bytes(56) + os.urandom(16))  # A LinkRequest, and a wrong proof.
    assert stream.read() == b""
"""


def first_line(agent, identity, newest=ssl.TLSVersion.TLSv1_3):
    """What the agent says to a client with that certificate."""
    context = ssl.create_default_context(cafile=agent.authority.user())
    context.maximum_version = newest
    context.set_alpn_protocols(["hvdrun-agent"])
    if identity:
        context.load_cert_chain(identity)
    with (
        socket.create_connection(("127.0.0.1", agent.port), timeout=60) as plain,
        context.wrap_socket(plain, server_hostname="localhost") as tls,
    ):
        return tls.makefile().readline()


@contextlib.contextmanager
def imitation(identity, greeting):
    """The port of a TLS server for one caller, with credentials that no agent would start with."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(identity)

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as plain:
            plain.settimeout(60)
            with context.wrap_socket(plain, server_side=True) as tls:
                tls.sendall(greeting)
                tls.recv(1)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        thread = threading.Thread(target=serve)
        thread.start()
        yield listener.getsockname()[1]
        thread.join(60)


def test_clients_without_the_right_certificate_are_refused(agent, authority, hold, tmp_path):
    job = hold(agent, "-np", 2)
    other = Authority(tmp_path / "other")
    authority.expire(authority.user("bob"))
    assert first_line(agent, authority.user()).startswith("hvdrun-agent-greets ")
    for identity, alert in [
        (None, "CERTIFICATE_REQUIRED"),
        (other.user(), "UNKNOWN_CA"),
        (authority.host("host1"), "UNSUPPORTED_CERTIFICATE"),
        (authority.user("bob"), "CERTIFICATE_EXPIRED"),
    ]:
        with pytest.raises(ssl.SSLError, match=alert):
            first_line(agent, identity)
    with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
        first_line(agent, authority.user(), newest=ssl.TLSVersion.TLSv1_2)
    agent.wait_for("no TLS with 127.0.0.1: certificate has expired")

    with contextlib.ExitStack() as stack:
        for text in [b"GET / HTTP/1.0\r\n\r\n", b""] * 40:
            stack.enter_context(socket.create_connection(("127.0.0.1", agent.port))).sendall(text)
        agent.hvdrun("true").check()
    assert agent.so_far().stderr.count("no TLS with") <= 20
    job.release()
    assert len(re.findall(r"job \d+ of", agent.so_far().stderr)) == 2


def test_a_launcher_says_what_is_wrong_with_either_sides_credentials(agent, authority, tmp_path):
    def message(credentials, status, *options, port=agent.port):
        options = ["--credentials", credentials, "--agent-port", port, *options, "true"]
        return hvdrun(*options).check(status).stderr

    alice = authority.user()
    assert "not a host's from your authority" in message(Authority(tmp_path / "other").user(), 125)
    assert "holds a host's credentials, where a user's" in message(authority.host(), 2)
    assert "certificate is for localhost" in message(alice, 125, "-H", "127.0.0.1")
    authority.expire(authority.user("bob"))
    assert re.search(r"bob.pem expired on .* --renew", message(authority.user("bob"), 2))
    authority.issue("--users", "bob", "--renew", "--days", 3)
    assert "bob.pem expires on" in message(authority.user("bob"), 0)

    with imitation(authority.host(), b"hvdrun-agent-greets 999 7.0.0\n") as port:
        assert "its hvdrun 7.0.0 (protocol 999) does not work with" in message(
            alice, 125, port=port
        )
    with imitation(authority.user("bob"), b"") as port:
        assert "not a host's from your authority" in message(alice, 125, port=port)
    authority.expire(authority.host())
    with imitation(authority.host(), b"") as port:
        assert "its agent's certificate has expired; renew" in message(alice, 125, port=port)


def test_an_alias_lets_a_launcher_use_an_address(authority):
    authority.issue("--hosts", "localhost", "--aliases", "127.0.0.1", "--renew")
    with Agent(authority) as agent:
        agent.hvdrun("-H", "127.0.0.1", "true").check()


def test_a_data_connection_without_the_secret_is_refused(hosts, authority, tmp_path):
    options = ["--credentials", authority.user(), "-H", "host1:2,host2:1"]
    with (
        Agent(authority, "--slots", 2, hosts=hosts, on="host1"),
        Agent(authority, hosts=hosts, on="host2"),
        hosts.start_hvdrun(*options, sys.executable, "-c", WORKER, tmp_path / "gate") as job,
    ):
        ready = job.wait_for("ready", count=3)
        for rank, host in enumerate(["host1", "host1", "host2"]):
            pid = ready.out(rank)[0].split()[1]
            port = re.search(rf":(\d+) .*pid={pid},", hosts.shell("ss -Hltnp", on=host))[1]
            hosts.run([sys.executable, "-c", STRANGER, host, port]).check()
        (tmp_path / "gate").touch()
        result = job.finish().check()
        assert result.out(0)[1:] == result.out(2)[1:] == ["10000.0"]
