"""Large and long jobs of C workers, which check every result. The figures are counts."""

import os

import kill_stress
import pytest
from c_workers import EVERY_COLLECTIVE, NEW_NAMES, footprints
from support import hvdrun


def limited(open_files):
    """Root would be spared the part of the limit that counts descriptors in transit."""
    unprivileged = ["setpriv", "--bounding-set=-sys_admin,-sys_resource"]
    return [*(unprivileged if os.geteuid() == 0 else []), "prlimit", f"--nofile={open_files}"]


@pytest.mark.parametrize(
    ("ranks", "open_files"),
    [(36, 56), *(pytest.param(ranks, 1024, marks=pytest.mark.slow) for ranks in (256, 300))],
)
def test_descriptors_do_not_grow_with_the_ranks_of_a_host(ranks, open_files):
    job = hvdrun("-np", ranks, *limited(open_files), EVERY_COLLECTIVE, 5000, timeout=280)
    found = footprints(job)
    assert len(found) > 10
    for figures in found.values():
        assert figures["descriptors"] <= 32
        assert figures["tcp_connections"] == 0


def on_four_hosts(hosts, each, *command):
    slots = ",".join(f"{name}:{each}" for name in hosts.names)
    return footprints(hosts.hvdrun("-np", 4 * each, "-H", slots, *command))


def test_connections_are_made_when_an_operation_needs_them(hosts):
    found = on_four_hosts(hosts, 3, EVERY_COLLECTIVE, 50_000, "barrier", "allreduce", "alltoall")
    counts = [figures["tcp_connections"] for figures in found.values()]
    # The first leader has 2 for notices and 3 for agreement. Data then takes 2, and in the end 9.
    assert counts == [5, 5, 7, 14]


def test_a_job_may_have_more_ranks_than_one_can_keep_connections_to(hosts):
    found = on_four_hosts(hosts, 9, *limited(48), EVERY_COLLECTIVE, 5000, "alltoall", "adasum")
    assert found["adasum"]["tcp_connections"] <= 8


@pytest.mark.parametrize("count", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_ever_new_names_leave_memory_flat(count):
    # What glibc keeps in a thread's cache of free memory would count as used.
    exact = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    early, *_, last = footprints(
        hvdrun("-np", 2, NEW_NAMES, count, env=exact, timeout=280)
    ).values()
    # Buffers that are kept for their capacity still meet larger rounds now and then.
    assert last["heap_kib"] <= early["heap_kib"] + 16
    assert last["private_kib"] <= early["private_kib"] + 256
    for figure in ("descriptors", "threads"):
        assert last[figure] <= early[figure]
    # A set's thread leaves its stack and its heap for the next.
    assert last["mappings"] <= early["mappings"] + 4


def test_a_few_rounds_of_the_kill_stress(make_hosts):
    tally = kill_stress.run(make_hosts(kill_stress.HOSTS), seed=0, numbers=range(8))
    assert not tally["failed"]
    assert sum(count for what, count in tally.items() if what.startswith("in ")) == 8
