"""NCCL_SOCKET_IFNAME in elastic jobs. test_remote.py has that of static ones."""

import sys

import pytest
from support import hvdrun
from test_elastic import FOLLOWER, HERE, publish

PRINT = ["sh", "-c", "echo ${NCCL_SOCKET_IFNAME-unset}"]
TELL = "import os; print(os.environ['HOROVOD_HOSTNAME'], 'has', os.getenv('NCCL_SOCKET_IFNAME'))"


def add_dead_end(hosts, on, interface="eth10"):
    hosts.shell(
        f"ip link add {interface} type bridge; ip address add 192.168.9.9/24 dev {interface}\n"
        f"ip link set {interface} up",
        on=on,
    )


def follow(hosts, listing, *options, **more):
    options = ["-np", 1, "--max-np", 8, "--host-discovery-script", f"cat {listing}", *options]
    return hosts.start_hvdrun(*options, sys.executable, "-c", TELL + FOLLOWER, cwd=HERE, **more)


def told(result):
    return [
        line.partition("<stdout>:")[2] for line in result.stdout.splitlines() if " has " in line
    ]


def warnings_of(result):
    return [line for line in result.messages if ": size " not in line]


@pytest.mark.parametrize("ipv4", [True, False])
def test_the_first_hosts_get_what_a_static_job_would(make_hosts, ipv4):
    hosts = make_hosts(3, decoys=True, ipv4=ipv4)
    add_dead_end(hosts, "host1")

    def values(*options, **env):
        options = ["-np", 3, "--min-np", 3, "-H", "host1:1,host2:1,host3:1", *options]
        result = hosts.hvdrun(*options, *PRINT, on="host1", env=env).check()
        assert result.messages == []
        return [result.out(rank)[0] for rank in range(3)]

    assert values() == ["=eth1", "ens2", "ib3"]
    assert values("--network-interfaces", "eth1,ens2,ib3,docker0") == ["=eth1", "ens2", "ib3"]
    assert values(NCCL_SOCKET_IFNAME="mine") == ["mine"] * 3


def test_a_job_that_cannot_leave_its_machine_uses_loopback():
    for listed in ("localhost:2", "localhost:1,127.0.0.1:1"):
        assert hvdrun("-np", 2, "--min-np", 2, "-H", listed, *PRINT).check().out(1) == ["lo"]


def test_a_job_grows_from_one_host_and_outlives_it(make_hosts, tmp_path):
    hosts = make_hosts(3, decoys=True)
    add_dead_end(hosts, "host1")
    listing = tmp_path / "hosts"
    publish(listing, "host1:2")
    with follow(hosts, listing) as launch:
        launch.wait_for("is 1/2 in 1")
        publish(listing, "host1:2\nhost2:1")
        launch.wait_for("is 2/3 in 2")
        publish(listing, "host2:1")
        launch.wait_for("is 0/1 in 3")
        publish(listing, "host2:2\nhost3:1")
        result = launch.wait_for("is 2/3 in ", count=2)
    expected = ["host1 has =eth1"] * 2 + ["host2 has ens2"] * 2 + ["host3 has ib3"]
    assert sorted(told(result)) == expected
    assert warnings_of(result) == []


def test_the_launchers_own_host_starts_with_its_default_route(make_hosts):
    hosts = make_hosts(1, decoys=True)

    def value(*options):
        command = [*options, "--host-discovery-script", "echo host1:1", *PRINT]
        return hosts.hvdrun(*command, on="host1").check().out(0)[0]

    assert value() == "unset"
    hosts.shell("ip -6 route add default dev eth1", on="host1")
    assert value() == "eth1"
    hosts.shell("ip -6 route delete default; ip route add default dev eth1", on="host1")
    assert value() == "eth1"
    assert value("--network-interfaces", "eth1,docker0") == "eth1,docker0"
    add_dead_end(hosts, "host1", "ib0")
    assert value() == "unset"


@pytest.mark.parametrize("own", [None, "mine"])
def test_a_default_route_that_misleads_is_reported_and_corrected(make_hosts, tmp_path, own):
    hosts = make_hosts(2)
    add_dead_end(hosts, "host1")
    hosts.shell("ip route add default dev eth10", on="host1")
    listing = tmp_path / "hosts"
    publish(listing, "host1:1")
    with follow(hosts, listing, on="host1", env={"NCCL_SOCKET_IFNAME": own}) as launch:
        launch.wait_for("is 0/1 in 1")
        publish(listing, "host1:1\nhost2:1")
        launch.wait_for("is 1/2 in 2")
        publish(listing, "host1:2\nhost2:1")
        result = launch.wait_for("is 2/3 in 3")
    if own:
        assert told(result) == ["host1 has mine", "host2 has mine", "host1 has mine"]
        assert warnings_of(result) == []
    else:
        assert told(result) == ["host1 has eth10", "host2 has ens2", "host1 has =eth1"]
        (warning,) = warnings_of(result)
        assert "NCCL_SOCKET_IFNAME=eth10" in warning and "--network-interfaces" in warning


def test_a_newcomer_that_no_host_reaches_is_named_and_still_starts(make_hosts, tmp_path):
    hosts = make_hosts(2, decoys=True)
    hosts.shell(f"ip route add prohibit {hosts.address('host2')}", on="host1")
    listing = tmp_path / "hosts"
    publish(listing, "host1:1")
    with follow(hosts, listing) as launch:
        launch.wait_for("is 0/1 in 1")
        publish(listing, "host1:1\nhost2:1")
        result = launch.wait_for("is 1/2 in 2")
    assert told(result) == ["host1 has eth1", "host2 has None"]
    assert "host1 cannot connect to host2" in result.stderr


@pytest.mark.parametrize("lost", [["host3"], ["host1", "host3"]], ids=["one", "both"])
def test_a_newcomer_is_probed_although_its_neighbours_are_lost(make_hosts, tmp_path, lost):
    hosts = make_hosts(4, decoys=True)
    listing = tmp_path / "hosts"
    publish(listing, "host1:1\nhost2:1\nhost3:1")
    with follow(hosts, listing, "-np", 3, "--min-np", 1, "--failure-timeout", 6) as launch:
        launch.wait_for("is 2/3 in 1")
        for host in lost:
            hosts.cut(host)
        publish(listing, "host1:1\nhost2:1\nhost3:1\nhost4:1")
        launch.wait_for("host4 has eth4")


def test_a_job_stops_while_its_workers_wait_for_the_probe(make_hosts, tmp_path):
    hosts = make_hosts(2, decoys=True)
    # Nothing answers at this hardware address, so the probe takes its full time.
    target = f"{hosts.address('host2')} dev eth1"
    hosts.shell(f"ip neighbour replace {target} lladdr 02:00:00:00:00:01", on="host1")
    listing = tmp_path / "hosts"
    publish(listing, "host1:1\nhost2:1")
    with follow(hosts, listing, "-np", 2, "--verbose", "--grace-period", 600) as launch:
        launch.wait_for("starting rank 1")
        launch.process.terminate()
        launch.finish().check(143)
