import json

import pytest
from support import hvdrun

OPERATIONS = ["allreduce", "broadcast", "allgather", "reducescatter", "alltoall"]


def test_every_operation_between_hosts(hosts):
    options = ["--operations", *OPERATIONS, "--sizes", "4", "3KiB", "--seconds=0.01", "--json"]
    result = hosts.hvdrun("bench", "-H", "host1:2,host2:1", "--", *options).check()
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [row["operation"] for row in rows[::2]] == OPERATIONS
    assert [row["bytes"] for row in rows] == [4, 3072] * 2 + [12, 3072] * 3
    for row, share in zip(rows[1::2], [4 / 3, 1, 2 / 3, 2 / 3, 2 / 3]):
        assert (row["ranks"], row["hosts"]) == (3, 2)
        assert row["bus_gigabytes_per_second"] == pytest.approx(3.072 / row["microseconds"] * share)


def test_a_job_files_command_gives_way_to_the_table(tmp_path):
    (tmp_path / "job.yaml").write_text("command: 'false'\nnp: 2")
    result = hvdrun("bench", tmp_path / "job.yaml", "--", "--sizes=1M", "--seconds=0.01").check()
    about, heading, row = result.stdout.splitlines()
    assert about.startswith("Ranks: 2. Hosts: 1.") and heading.endswith("BUS GB/s")
    assert row.split()[:3] == ["allreduce", "1", "MiB"]


def test_a_bad_size_is_named():
    assert "not 'big'" in hvdrun("bench", "--", "--sizes", "big").check(2).stderr
