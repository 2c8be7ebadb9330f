"""Test hosts: namespaces on a private bridge, each with its own name, interface and sshd.

    with Hosts(2) as hosts:  # In a test, the `hosts` fixture.
        before = hosts.bytes_sent("host1")
        hosts.hvdrun("-np", 4, "-H", "host1:2,host2:2", "python", "train.py").check()
        assert hosts.bytes_sent("host1") > before

The launcher runs on "head", one more host, which holds the bridge. Every host can ssh to every
other without options. All share this machine's files and process ids, but /etc/hosts, the home
directory that ssh reads, /run and the network are their own: nothing outside changes, and nothing
outside can be reached.
"""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from .launch import Launch, wait_until
from .processes import find_processes, signal_processes

HEAD = "head"
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
# All namespaces share the kernel's neighbour table, which usually holds 1,024 learnt entries.
_MAX_WITH_ARP = 16


def why_no_hosts():
    """What is missing to make test hosts here, or None."""
    if os.geteuid() != 0:
        return "root, to make test hosts"
    for program in ("ip", "nsenter", "setpriv", "ssh", "ssh-keygen", "sshd", "unshare"):
        if not shutil.which(program, path=_PATH):
            return f"the program {program}"
    if subprocess.run(["unshare", "--net", "--mount", "--uts", "true"]).returncode != 0:
        return "permission to make namespaces"
    return None


def _sanitizer_options():
    """An agent's reports must go where scripts/test looks for them."""
    words = [
        f"{name}={value}" for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")
    ]
    return f"SetEnv {' '.join(words)}\n" if words else ""


class Hosts:
    """`count` hosts named host1, host2 and so on.

    With `decoys`, each also has a docker0 with one and the same address, and resolves its own
    name to 127.0.1.1. Without `ipv4`, they have only IPv6 addresses.
    """

    def __init__(self, count, decoys=False, ipv4=True):
        self.names = [f"host{number}" for number in range(1, count + 1)]
        self.directory = Path(tempfile.mkdtemp(prefix="hvdrun-hosts-"))
        #: The home of root, and of its twin "guest", as ssh and sshd see it.
        self.home = self.directory / "home"
        self._decoys = decoys
        self._ipv4 = ipv4
        self._holders = {}
        self._daemons = []
        try:
            self._write_configuration()
            for name in [HEAD, *self.names]:
                self._create(name)
            for name in self._holders if ipv4 and count > _MAX_WITH_ARP else ():
                self._introduce_neighbours(name)
            for name in self.names:
                self.start_sshd(name)
        except BaseException:
            self.close()
            raise

    def address(self, name, version=4):
        number = self._number(name)
        return (
            f"10.77.{number // 250}.{number % 250 + 1}" if version == 4 else f"fd77::{number + 1}"
        )

    def interface(self, name):
        number = self._number(name)
        return "bridge0" if name == HEAD else f"{('ib', 'eth', 'ens')[number % 3]}{number}"

    def command(self, words, on=HEAD, cwd=None):
        """`words` as a command line that runs on that host, under the process id it starts with."""
        enter = ["nsenter", f"--target={self._holders[on].pid}", "--net", "--uts", "--mount"]
        return [*enter, "env", f"--chdir={cwd or os.getcwd()}", *words]

    def start(self, words, on=HEAD, cwd=None, **options):
        """Starts any command on a host, and returns its Launch."""
        return Launch(self.command(words, on, cwd), **options)

    def run(self, words, timeout=120, **options):
        """Runs any command on a host, and returns its Result."""
        with self.start(words, **options) as launch:
            return launch.finish(timeout)

    def start_hvdrun(self, *arguments, **options):
        return self.start(["hvdrun", *arguments], **options)

    def hvdrun(self, *arguments, **options):
        return self.run(["hvdrun", *arguments], **options)

    def shell(self, script, on=HEAD):
        """Runs shell lines that must succeed, such as `ip`, `tc` or `mount`. Returns the output."""
        return self.run(["sh", "-ec", script], on=on, env={"PATH": _PATH}).check().stdout

    def bytes_sent(self, name):
        return self._counters(name)[8]

    def bytes_received(self, name):
        return self._counters(name)[0]

    def cut(self, name):
        """Silently drops all of a host's traffic, as a failed switch would."""
        self.shell(f"ip link set port{self._number(name)} nomaster")

    def restore(self, name):
        self.shell(f"ip link set port{self._number(name)} master bridge0")

    def split(self, *names, keeps_head=True):
        """Silently parts these hosts from the others, until mend()."""
        others = [name for name in self.names if name not in names] + [HEAD] * (not keeps_head)
        script = ["add table inet split"]
        script.append("add chain inet split in { type filter hook input priority 0; }")
        for family, version in ("ip", 4), ("ip6", 6):
            addresses = ", ".join(self.address(name, version) for name in others)
            script.append(f"add rule inet split in {family} saddr {{ {addresses} }} drop")
        # One shell changes all hosts, so that they are parted at nearly the same moment.
        commands = [self.command(["nft", "; ".join(script)], on=name) for name in names]
        self.shell("\n".join(map(shlex.join, commands)))

    def mend(self, *names):
        for name in names:
            self.shell("nft delete table inet split", on=name)

    def add_name(self, name, address):
        """Makes a name resolve on every host."""
        for host in self._holders:
            with open(self.directory / f"hosts.{host}", "a") as file:
                file.write(f"{address} {name}\n")

    def processes(self, name, where=lambda process: True):
        """The ids of a host's processes, its sshd included. `where` gets their folders in /proc."""
        network = os.readlink(f"/proc/{self._holders[name].pid}/ns/net")
        found = find_processes(
            lambda process: os.readlink(process / "ns/net") == network and where(process)
        )
        return [pid for pid in found if pid != self._holders[name].pid]

    def kill(self, name, where=lambda process: True):
        """Kills those of `processes`, and returns their ids."""
        pids = self.processes(name, where)
        signal_processes(pids, signal.SIGKILL)
        return pids

    def start_daemon(self, words, on, **options):
        """Starts a process that lives until the hosts close, and returns its Launch."""
        self._daemons.append(
            self.start(["setpriv", "--pdeathsig=KILL", *words], on, "/", **options)
        )
        return self._daemons[-1]

    def start_sshd(self, name, port=22):
        sshd = shutil.which("sshd", path=_PATH)
        words = [sshd, "-D", "-e", "-p", port, "-f", self.directory / "sshd_config"]
        self.start_daemon(words, name).wait_for("Server listening", count=2)

    def close(self):
        for name, holder in self._holders.items():
            if holder.poll() is None:
                wait_until(lambda name=name: not self.kill(name), f"{name} to empty")
            holder.communicate(timeout=60)
        for daemon in self._daemons:
            daemon.__exit__()
        self._holders, self._daemons = {}, []
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _number(self, name):
        return 0 if name == HEAD else self.names.index(name) + 1

    def _hardware_address(self, name):
        return "02:77:00:00:{:02x}:{:02x}".format(*divmod(self._number(name) + 1, 256))

    def _introduce_neighbours(self, name):
        """Permanent entries do not count against the table's limit."""
        lines = [
            f"neighbour replace {self.address(other)} lladdr {self._hardware_address(other)}"
            f" dev {self.interface(name)} nud permanent\n"
            for other in self._holders
            if other != name
        ]
        self.shell(f"ip -batch - <<END\n{''.join(lines)}END", on=name)

    def _counters(self, name):
        for line in Path(f"/proc/{self._holders[name].pid}/net/dev").read_text().splitlines():
            interface, _, numbers = line.partition(":")
            if interface.strip() == self.interface(name):
                return [int(number) for number in numbers.split()]
        raise LookupError(f"{name} has lost its interface")

    def _write_configuration(self):
        ssh = self.home / ".ssh"
        ssh.mkdir(parents=True, mode=0o700)
        host_key = self.directory / "host_key"
        for key in (host_key, ssh / "id_ed25519"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        shutil.copy(ssh / "id_ed25519.pub", ssh / "authorized_keys")
        (ssh / "known_hosts").write_text("* " + Path(f"{host_key}.pub").read_text())
        users = Path("/etc/passwd").read_text().splitlines(keepends=True)
        ours = [f"{user}:*:0:0::{self.home}:/bin/bash\n" for user in ("root", "guest")]
        files = {
            "passwd": "".join(ours + [line for line in users if not line.startswith("root:")]),
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            # The default key exchange takes several times as long.
            "ssh_config": "KexAlgorithms curve25519-sha256\n",
            "sshd_config": f"HostKey {host_key}\nPidFile none\nStrictModes no\nUsePAM no\n"
            f"PasswordAuthentication no\nMaxStartups 100\n{_sanitizer_options()}",
        }
        version = 4 if self._ipv4 else 6
        for host in [HEAD, *self.names]:
            lines = ["127.0.0.1 localhost\n"]
            for name in [HEAD, *self.names]:
                is_decoy = self._decoys and name == host
                lines.append(f"{'127.0.1.1' if is_decoy else self.address(name, version)} {name}\n")
            files[f"hosts.{host}"] = "".join(lines)
        for name, text in files.items():
            (self.directory / name).write_text(text)

    def _create(self, name):
        # The holder keeps the namespaces until its standard input closes, even if we are killed.
        holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo made; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if holder.stdout.readline() != b"made\n":
            raise OSError(f"cannot make the namespaces of {name}")
        self._holders[name] = holder
        interface, port = self.interface(name), f"port{self._number(name)}"
        address = self._hardware_address(name)
        if name == HEAD:
            # A bridge otherwise changes its hardware address as ports come and go.
            self.shell(f"ip link add {interface} address {address} type bridge")
        else:
            self.shell(
                f"ip link add {port} type veth peer name {interface} address {address}"
                f" netns {holder.pid}\n"
                f"ip link set {port} master bridge0 up"
            )
        self.shell("\n".join(self._set_up_lines(name)), on=name)

    def _set_up_lines(self, name):
        interface, folder = self.interface(name), shlex.quote(str(self.directory))
        yield f"echo {name} >/proc/sys/kernel/hostname"
        yield f"mount -n --bind {folder}/hosts.{name} /etc/hosts"
        yield f"mount -n --bind {folder}/passwd /etc/passwd"
        yield f"mount -n --bind {folder}/nsswitch.conf /etc/nsswitch.conf"
        yield f"mount -n --bind {folder}/ssh_config /etc/ssh/ssh_config"
        yield "mount -n -t tmpfs -o mode=755 run /run; mkdir /run/sshd"
        yield "mount -n -t sysfs sys /sys"
        yield "ip link set lo up"
        if self._decoys:
            yield "ip link add docker0 type bridge; ip address add 172.17.0.1/16 dev docker0"
            yield "ip link set docker0 up"
        if self._ipv4:
            yield f"ip address add {self.address(name)}/16 dev {interface}"
        else:
            yield f"ip address add {self.address(name, 6)}/64 dev {interface} nodad"
        yield f"ip link set {interface} up"
