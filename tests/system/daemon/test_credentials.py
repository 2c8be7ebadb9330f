"""`hvdrun credentials`, and what reads its files."""

import getpass
import stat
import subprocess

import pytest
from support import hvdrun, start_hvdrun


def contents(directory):
    return {str(p.relative_to(directory)): p.read_bytes() for p in directory.rglob("*.*")}


def test_one_step_makes_everything_private(tmp_path):
    folder = tmp_path / "new" / "pki"
    hvdrun("credentials", folder, "-H", "gpu[08-09]:4,10.1.2.3", umask=0).check()
    hosts = {f"hosts/{name}.pem" for name in ("gpu08", "gpu09", "10.1.2.3")}
    user = f"users/{getpass.getuser()}.pem"
    assert set(contents(folder)) == {"authority-secret.pem", user, *hosts}
    for path in [folder, *folder.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_openssl_agrees_on_what_each_certificate_is_for(authority):
    def verifies(path, *options):
        command = ["openssl", "verify", "-x509_strict", "-CAfile", authority.user("bob")]
        return subprocess.run([*command, *options, path], timeout=60).returncode == 0

    assert verifies(authority.host("host1"), "-purpose", "sslserver", "-verify_hostname", "host1")
    assert not verifies(authority.host("host1"), "-verify_hostname", "host2")
    assert not verifies(authority.host("host1"), "-purpose", "sslclient")
    assert verifies(authority.user(), "-purpose", "sslclient")
    assert not verifies(authority.user(), "-purpose", "sslserver")


def test_adding_changes_nothing_that_exists_and_renewing_only_what_is_named(authority):
    before = contents(authority.directory)
    table = authority.issue("--hosts", "host1,host9", "--users", "carol")
    assert table.count(" new\n") == 2 and table.count(" kept\n") == 1
    assert contents(authority.directory).items() > before.items()
    authority.issue("--hosts", "host1", "--aliases", "one.example,fd00::1", "--renew")
    assert "host1, one.example, fd00::1" in authority.issue("--hosts", "host1", "--renew")
    after = contents(authority.directory)
    assert [name for name in before if before[name] != after[name]] == ["hosts/host1.pem"]


def test_commands_at_once_share_one_authority(tmp_path):
    commands = [start_hvdrun("credentials", tmp_path, "-H", f"h{i}") for i in range(6)]
    for command in commands:
        with command:
            command.finish().check()
    table = hvdrun("credentials", tmp_path).check().stdout
    assert table.count("/hosts/") == 6 and "another authority" not in table


@pytest.mark.parametrize("damage", ["lost", "cut"])
def test_a_lost_or_damaged_authority_is_never_replaced(authority, damage):
    secret = authority.directory / "authority-secret.pem"
    secret.unlink() if damage == "lost" else secret.write_text(secret.read_text()[:300])
    before = contents(authority.directory)
    result = hvdrun("credentials", authority.directory, "-H", "host9", "--renew").check(2)
    assert "authority-secret.pem" in result.stderr
    assert contents(authority.directory) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give --hosts or --users"),
        ("--hosts ../x", "not a host name"),
        ("--users a/b", "--users: "),
        ("--users " + "u" * 65, "at most 64"),
        ("--hosts a,b --aliases c", "exactly one host"),
        ("--hosts a --days 0", "--days: expected a whole number"),
        ("--hosst a", "did you mean"),
        ("--host a", "ambiguous"),
        ("--hosts a --hostfile b", "excludes"),
        ("--hosts a -H b", "given twice"),
        ("--hosts", "needs a value: LIST"),
        ("--hosts a b", "unexpected 'b'"),
    ],
)
def test_mistakes_make_nothing(tmp_path, options, message):
    assert message in hvdrun("credentials", tmp_path / "pki", *options.split()).check(2).stderr
    assert not list(tmp_path.iterdir())


def test_an_agent_starts_only_with_sound_credentials_of_a_host(authority):
    def refusal(*options):
        return hvdrun("agent", "--listen", "127.0.0.1:0", "--allow-root", *options).check(2).stderr

    path = authority.host()
    text = path.read_text()
    assert "hvdrun credentials DIR" in refusal()
    assert "cannot read" in refusal("--credentials", path.with_name("absent"))
    assert "holds a user's credentials" in refusal("--credentials", authority.user())
    assert "the authority's" in refusal("--credentials", path.parent / "../authority-secret.pem")
    for changed, message in [
        (text.replace("credentials 1", "credentials 2"), "of version 1, not '2'"),
        (text.partition("\n")[2], "was not made by hvdrun credentials"),
        (text[:-100], "is damaged"),
    ]:
        path.write_text(changed)
        assert message in refusal("--credentials", path)
    path.write_text(text)
    authority.expire(path)
    assert "expired on 20" in refusal("--credentials", path)
    assert " expired\n" in authority.issue()
    path.chmod(0o644)
    assert "chmod 600" in refusal("--credentials", path)
