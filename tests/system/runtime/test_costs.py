"""What operations cost the network and a rank costs its host, by counting."""

import csv
import json
import math
import sys

import pytest
from support import ROOT, hvdrun

BENCHMARKS = ROOT / "benchmarks"


def report_of(hosts, slots, worker, *arguments):
    ranks = sum(int(slot.partition(":")[2]) for slot in slots)
    command = [sys.executable, BENCHMARKS / worker, *arguments]
    result = hosts.hvdrun("-np", ranks, "-H", ",".join(slots), *command, timeout=280)
    return json.loads(result.check().out(0)[0])


def check_traffic(hosts, counts):
    found = report_of(hosts, [f"{name}:1" for name in hosts.names], "count_traffic.py", *counts)
    assert len(found) == len(counts)
    for count, sent in zip(counts, found):
        assert round(sent["messages"]) == math.ceil(math.log2(count))
        surplus = 0 if count & (count - 1) == 0 else 1
        assert 1 <= sent["allreduce 1 MiB"] <= 2 + surplus
        assert 1 <= sent["allreduce"] <= 2 + surplus
        assert 0.5 <= sent["reducescatter"] <= 1.01 + surplus / 10
        assert 1 <= sent["broadcast"] <= 2


def test_rounds_grow_with_the_logarithm_of_the_hosts_and_bytes_do_not_grow(hosts):
    check_traffic(hosts, [2, 3, 4])


@pytest.mark.slow
def test_the_same_holds_up_to_32_hosts(make_hosts):
    check_traffic(make_hosts(32), [7, 8, 16, 24, 32])


def test_hosts_with_tiny_socket_buffers_do_not_wait_for_each_other(make_hosts):
    hosts = make_hosts(3)
    for name in hosts.names:
        for buffer in ("tcp_rmem", "tcp_wmem"):
            hosts.shell(f"echo 16384 16384 16384 >/proc/sys/net/ipv4/{buffer}", on=name)
    # It checks the result of every kind of collective.
    assert report_of(hosts, ["host1:2", "host2:1", "host3:1"], "footprint.py", 0.01, 8)


def test_an_idle_rank_never_wakes_and_shared_memory_is_bounded(make_hosts):
    hosts = make_hosts(2)
    for name in hosts.names:
        hosts.shell("mount -n -t tmpfs -o size=64m shm /dev/shm", on=name)
    found = report_of(hosts, ["host1:2", "host2:2"], "footprint.py", 1, 80)
    # The alarms of the last operations may still go off, once each.
    assert found["wake_ups"] <= 2
    assert 0 < found["shared_mib"][1] <= found["mapped_mib"] < 20
    assert found["dev_shm_bytes"] == 0


TRAIN = """
import numpy as np, horovod.numpy as hvd
hvd.init()
data = np.random.default_rng(hvd.rank()).normal(size=300_001).astype(np.float32)
first = hvd.allreduce(data)
assert all((hvd.allreduce(data) == first).all() for _ in range(60))
"""
QUICKLY = ["--autotune", "--autotune-warmup-samples=1", "--autotune-steps-per-sample=1"]


def test_autotuning_logs_its_trials_and_changes_no_bit(hosts, tmp_path):
    log = tmp_path / "log.csv"
    options = [*QUICKLY, "--autotune-log-file", log, "-np", 3, "-H", "host1:2,host2:1"]
    hosts.hvdrun(*options, sys.executable, "-c", TRAIN).check()
    *trials, best = csv.DictReader(log.read_text().splitlines())
    assert {int(trial["chunk_kib"]) for trial in trials} == {32, 64, 128, 256, 512, 1024}
    assert {int(trial["parcel_kib"]) for trial in trials} == {128, 256, 512, 1024, 2048}
    assert best in trials
    assert 1.04 * float(best["score"]) + 0.1 >= max(float(trial["score"]) for trial in trials) > 0


def test_autotuning_says_when_it_cannot_help(tmp_path):
    alone = hvdrun(*QUICKLY, "-np", 1, sys.executable, "-c", TRAIN).check()
    assert "nothing to autotune" in alone.stderr
    log = tmp_path / "absent" / "log.csv"
    failed = hvdrun(*QUICKLY, "--autotune-log-file", log, "-np", 2, sys.executable, "-c", TRAIN)
    assert failed.status == 1
    assert f"cannot write the autotune log {log}" in failed.stderr
