import pytest

from horovod.runner.elastic.discovery import FixedHosts, HostDiscoveryScript


def test_a_script_is_run_for_each_answer(tmp_path):
    listing = tmp_path / "hosts"
    discovery = HostDiscoveryScript(f"cat '{listing}'", 3)
    listing.write_bytes(b"\xef\xbb\xbfa:2\r\n\n  b \na:2\n[fd00::2]:4\n10.0.0.1:0")
    assert discovery.find_available_hosts_and_slots() == {
        "a": 2,
        "b": 3,
        "fd00::2": 4,
        "10.0.0.1": 0,
    }
    listing.write_text("")
    assert discovery.find_available_hosts_and_slots() == {}


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        ("echo a:2; echo no quota >&2; exit 3", RuntimeError, "status 3: no quota"),
        ("echo a:many", ValueError, "'a:many', which is not HOST or HOST:SLOTS"),
        ("echo a", ValueError, "'a' without a number of slots"),
    ],
)
def test_a_bad_script_is_named(script, error, message):
    with pytest.raises(error, match=message):
        HostDiscoveryScript(script, None).find_available_hosts_and_slots()


def test_fixed_hosts_change_only_when_set():
    discovery = FixedHosts({"a": 1})
    discovery.find_available_hosts_and_slots().clear()
    assert discovery.find_available_hosts_and_slots() == {"a": 1}
    discovery.set({"b": 2})
    assert discovery.find_available_hosts_and_slots() == {"b": 2}
