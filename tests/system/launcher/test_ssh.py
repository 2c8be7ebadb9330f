"""Jump hosts, and servers that drop logins."""

import fcntl
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from support import require
from support.processes import signal_processes

LONG_TIMEOUTS = ["--start-timeout=240", "--failure-timeout=240"]


def wrap_ssh(folder, lines):
    """Returns the variables under which `lines` run before each ssh. `tries` counts those."""
    (folder / "ssh").write_text(
        f'#!/bin/sh\necho >>{folder}/tries\n{lines}\nexec {shutil.which("ssh")} "$@"\n'
    )
    (folder / "ssh").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.mark.parametrize("words", ["", "words that no ssh has used yet"])
def test_a_login_that_ssh_gives_up_on_is_tried_again_whatever_it_says(hosts, tmp_path, words):
    env = wrap_ssh(tmp_path, f"mkdir {tmp_path}/once 2>&- && {{ echo {words} >&2; exit 255; }}")
    assert hosts.hvdrun("-H", "host1:1", "uname", "-n", env=env).check().out(0) == ["host1"]
    assert (tmp_path / "tries").read_text() == "\n\n"


def test_a_refused_key_is_offered_once_even_if_ssh_is_set_to_be_quiet(hosts, tmp_path):
    (tmp_path / "config").write_text("LogLevel QUIET\nIdentityFile /absent\n")
    env = wrap_ssh(tmp_path, f'set -- -F {tmp_path}/config "$@"')
    assert "Permission denied" in hosts.hvdrun("-H", "host1", "true", env=env).check(125).stderr
    assert (tmp_path / "tries").read_text() == "\n"


def test_ssh_uses_a_control_master_but_never_becomes_one(hosts, tmp_path):
    socket = hosts.home / "master"
    (tmp_path / "config").write_text(
        f"ControlMaster auto\nControlPersist 60\nControlPath {socket}\n"
    )
    env = wrap_ssh(tmp_path, f'set -- -F {tmp_path}/config "$@"')
    show_login = "printenv", "SSH_CONNECTION"
    own = hosts.hvdrun("-H", "host1", *show_login, env=env).check().out(0)
    assert not socket.exists()
    shared = hosts.run(["ssh", "host1", *show_login], env=env).check().stdout.splitlines()
    assert hosts.hvdrun("-H", "host1", *show_login, env=env).check().out(0) == shared != own
    hosts.run(["ssh", "-O", "exit", "host1"], env=env).check()


class JumpHost:
    """host1 leads to node1, node2 and so on, which are all host2. Both run that OpenSSH."""

    def __init__(self, hosts, version, max_startups):
        programs = Path(os.environ.get("HVDRUN_PEERS", "")) / f"openssh-{version}/bin"
        require(programs.is_dir(), "the OpenSSH releases that scripts/test --all installs")
        self.env = {"PATH": f"{programs}:{os.environ['PATH']}"}
        self.server = self._start_sshd(hosts, "host1", programs, max_startups)
        self._start_sshd(hosts, "host2", programs, "10:30:100")
        (hosts.home / ".ssh/config").write_text(
            "Port 2222\nKexAlgorithms curve25519-sha256\n"
            "Host node*\n HostName host2\n ProxyJump host1\n"
            "Host nowhere\n ProxyJump host1\n"
        )

    @staticmethod
    def _start_sshd(hosts, name, programs, max_startups):
        hosts.shell("mount -n -t tmpfs -o mode=755 var /var; mkdir /var/empty", on=name)
        usual = (hosts.directory / "sshd_config").read_text()
        config = hosts.directory / f"sshd_config.{name}"
        config.write_text(re.sub("MaxStartups .*", f"MaxStartups {max_startups}", usual))
        server = hosts.start_daemon([programs / "sshd", "-De", "-p", 2222, "-f", config], name)
        server.wait_for("Server listening", count=2)
        return server


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("version", ["old", "new"])
@pytest.mark.parametrize("max_startups", ["10:30:100", "3"])
def test_200_hosts_are_reached_through_a_jump_host(make_hosts, version, max_startups):
    hosts = make_hosts(2)
    jump = JumpHost(hosts, version, max_startups)
    options = ["-H", "node[1-200]:1", *LONG_TIMEOUTS]
    result = hosts.hvdrun(*options, "uname", "-n", env=jump.env, timeout=800).check()
    assert result.stdout.count("host2") == 200 and result.messages == []
    assert max_startups != "3" or "maxstartups" in jump.server.so_far().stderr.lower()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("version", ["old", "new"])
def test_all_hosts_reconnect_through_a_jump_host(make_hosts, tmp_path, version):
    hosts = make_hosts(2)
    servers = set(hosts.processes("host1"))
    jump = JumpHost(hosts, version, "3")
    command = ["sh", "-c", f"echo up; flock -s {tmp_path}/gate echo done"]
    with (tmp_path / "gate").open("w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        with hosts.start_hvdrun(
            "-H", "node[1-80]:1", *LONG_TIMEOUTS, *command, env=jump.env
        ) as job:
            job.wait_for("up\n", count=80, timeout=400)
            logins = set(hosts.processes("host1")) - servers - {jump.server.process.pid}
            signal_processes(logins, signal.SIGKILL)
            fcntl.flock(gate, fcntl.LOCK_UN)
            result = job.finish(400).check()
    assert result.stdout.count("done") == 80 and " again" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("version", ["old", "new"])
def test_failures_at_and_behind_a_jump_host_are_named(make_hosts, version):
    hosts = make_hosts(2)
    jump = JumpHost(hosts, version, "10:30:100")
    said = hosts.hvdrun("-H", "nowhere", "--start-timeout=10", "true", env=jump.env).stderr
    assert "nowhere: not reached in 10 s" in said and "check the name's spelling" in said
    key = shutil.move(hosts.home / ".ssh/id_ed25519", hosts.home / "key")
    said = hosts.hvdrun("-H", "node1", "-i", key, "true", env=jump.env).check(125).stderr
    assert "host1: Permission denied" in said and "not reached" not in said
