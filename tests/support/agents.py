"""Standing agents and their credentials.

authority = Authority(tmp_path / "credentials")
with Agent(authority, "--slots", 4) as agent:  # On this machine's loopback.
    agent.hvdrun("-np", 2, "true").check()
with Agent(authority, hosts=hosts, on="host1"):  # On a test host, at the default port.
    hosts.hvdrun("--credentials", authority.user(), "-H", "host1", "true").check()
"""

import re

from .launch import Launch, hvdrun, start_hvdrun


class Authority:
    def __init__(self, directory):
        self.directory = directory
        self.issue("--hosts", "localhost,host[1-4]", "--users", "alice,bob")

    def issue(self, *options):
        return hvdrun("credentials", self.directory, *options).check().stdout

    def host(self, name="localhost"):
        return self.directory / "hosts" / f"{name}.pem"

    def user(self, name="alice"):
        return self.directory / "users" / f"{name}.pem"

    def expire(self, path):
        """Signs a file's certificate again, so that it ran out yesterday."""
        secret = self.directory / "authority-secret.pem"
        script = """openssl x509 -x509toreq -in "$0" -key "$0" -copy_extensions copy |
            openssl x509 -req -CA "$1" -CAkey "$1" -days -1 -copy_extensions copy"""
        with Launch(["sh", "-c", script, path, secret]) as openssl:
            expired = openssl.finish().check()
        first = r"(?s)-----BEGIN CERTIFICATE.*?END CERTIFICATE-----\n"
        path.write_text(re.sub(first, expired.stdout, path.read_text(), count=1))


class Agent(Launch):
    """A running `hvdrun agent`. With a --config, `options` are all that it gets."""

    def __init__(self, authority, *options, hosts=None, on="localhost", **launch_options):
        if "--config" not in options:
            listen = ":7430" if hosts else "127.0.0.1:0"
            options += ("--listen", listen, "--credentials", authority.host(on), "--allow-root")
        command = ["setpriv", "--pdeathsig=KILL", "hvdrun", "agent", *options]
        super().__init__(hosts.command(command, on) if hosts else command, **launch_options)
        self.authority = authority
        try:
            self.port = int(re.search(r":(\d+) with", self.wait_for(" until ").stderr)[1])
        except BaseException:
            self.__exit__()
            raise

    def options(self, user="alice"):
        """What a launcher on this machine needs to reach it."""
        return ["--credentials", self.authority.user(user), "--agent-port", self.port]

    def hvdrun(self, *arguments, user="alice", **options):
        return hvdrun(*self.options(user), *arguments, **options)

    def start_hvdrun(self, *arguments, user="alice", **options):
        return start_hvdrun(*self.options(user), *arguments, **options)
