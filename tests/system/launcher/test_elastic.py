"""The launcher's part in elastic jobs. tests/system/elastic trains through faults."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from support import hvdrun, is_running, start_hvdrun, wait_until

HERE = Path(__file__).parent
PLACE = ["sh", "-c", "echo $HOROVOD_ELASTIC $HOROVOD_HOSTNAME $HOROVOD_RANK/$HOROVOD_SIZE"]
# Commits without end, and follows the launcher from one generation to the next.
FOLLOWER = """
import os, sys
from bare_worker import Aborted, Connection, Dismissed
commit, intact = 0, False
while True:
    link = Connection()
    try:
        link.join(commit=commit, intact=intact)
    except Dismissed as reason:
        sys.exit(print("dismissed:", reason))
    rank, local_rank = link.ranks[:2]
    print(f"pid {os.getpid()} slot {local_rank} is {rank}/{len(link.host_of_rank)}",
          f"in {link.generation} sync {link.synchronise}")
    commit = link.commit + 2
    try:
        intact = link.await_notice()
    except Aborted:
        intact = False
    link.close()
"""


def follow(*options, **more):
    return start_hvdrun(*options, sys.executable, "-c", FOLLOWER, cwd=HERE, **more)


def publish(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


SCRIPTS = {
    "plain": ("#!/bin/sh\necho localhost:2\necho 127.0.0.1:1\n", 0o755),
    "no first line": ("echo localhost:2; echo 127.0.0.1\n", 0o755),
    "not executable": (
        "#!/bin/bash\nhosts=(localhost:2 127.0.0.1)\nprintf '%s\\n' ${hosts[*]}",
        0o644,
    ),
    "from Windows": (
        "#!/bin/sh\r\nif true; then\r\n echo localhost:2\r\nfi\r\necho 127.0.0.1\r\n",
        0o755,
    ),
    "Python from Windows": (f"#!{sys.executable}\r\nprint('localhost:2\\n127.0.0.1')\r\n", 0o644),
    "noisy": (
        "echo oops >&2\nprintf '# all\\r\\n\\r\\n localhost:2 \\r\\nlocalhost:2\\r\\n127.0.0.1'\n",
        0o755,
    ),
    "leaves a daemon": ("sleep 3 &\necho localhost:2; echo 127.0.0.1\n", 0o755),
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_discovery_scripts_as_people_write_them(kind, tmp_path):
    text, mode = SCRIPTS[kind]
    script = tmp_path / "find $hosts.sh"
    script.write_bytes(text.encode())
    script.chmod(mode)
    result = hvdrun("-np", 3, "--host-discovery-script", script.name, *PLACE, cwd=tmp_path).check()
    assert [result.out(rank) for rank in range(3)] == [
        ["1 localhost 0/3"],
        ["1 localhost 1/3"],
        ["1 127.0.0.1 2/3"],
    ]
    assert result.messages == []


@pytest.mark.parametrize(
    "options, status, message",
    [
        (["--host-discovery-script", "echo no >&2; exit 3"], 2, "exited with status 3: no"),
        (["--host-discovery-script", "./absent.sh"], 2, "not found"),
        (["--host-discovery-script", "echo a:b:c d"], 2, "something other than hosts"),
        (["--host-discovery-script", "yes"], 2, "writes without end"),
        (["--host-discovery-script=true", "--elastic-timeout=0.3"], 125, "1 slot to start within"),
        (["-np", 3, "--min-np", 1, "-H", "localhost:2"], 125, "its hosts give it 2 slots"),
        (["--host-discovery-script", "echo localhost", "absent"], 127, "command not found"),
    ],
)
def test_a_job_that_cannot_start_says_why(options, status, message):
    assert message in hvdrun(*options, "true").check(status).messages[-1]


def test_a_program_that_cannot_start_is_not_tried_again():
    result = hvdrun("-np", 2, "--min-np", 1, "sh", "-c", "echo no module >&2; exit 3").check(3)
    assert result.stderr.count("<stderr>:no module") == 2
    assert "| no module" in result.stderr


def test_a_script_that_fails_or_hangs_later_keeps_its_last_list(tmp_path):
    script = tmp_path / "script"
    publish(script, "echo localhost:1")
    with follow("--host-discovery-script", script, "--start-timeout", 3) as launch:
        launch.wait_for("is 0/1 in 1")
        publish(script, "echo busy >&2; exit 1")
        launch.wait_for("exited with status 1: busy; keeping its last list")
        publish(script, "echo localhost:1")
        launch.wait_for("works again")
        publish(script, f"echo $$ > {tmp_path}/pid; trap '' TERM; sleep 600")
        launch.wait_for("has not finished in 3 s")
        hanging = int(wait_until((tmp_path / "pid").read_text, "the script's pid"))
        publish(script, "echo localhost:2")
        result = launch.wait_for("is 1/2 in 2")
        wait_until(lambda: not is_running(hanging), "the end of the script")
    assert "dismissed" not in result.stdout


def test_changes_are_told_in_a_line_each_and_kept_in_the_history(tmp_path):
    listing = tmp_path / "hosts"
    publish(listing, "localhost:2")
    options = ["-np", 2, "--min-np", 1, "--host-discovery-script", f"cat {listing}"]
    env = {"HVDRUN_STATE_DIR": tmp_path / "state"}
    with follow(*options, "--name=it", "--output-filename", tmp_path / "logs", env=env) as launch:
        first = launch.wait_for(" in 1 ", count=2).out(0)[0].split()[1]
        os.kill(int(first), signal.SIGKILL)
        launch.wait_for(" in 3 ", count=2)
        publish(listing, "localhost:2\n127.0.0.1:1")
        launch.wait_for(" in 4 ", count=3)
        status = json.loads(hvdrun("status", "--json", "it", env=env).check().stdout)
        publish(listing, "127.0.0.1:1")
        launch.wait_for("dismissed: localhost is no longer listed", count=2)
        launch.wait_for(" in 5 ")
        hvdrun("stop", "it", env=env).check()
        result = launch.finish().check(143)
    for rank, places in enumerate(
        [
            ["0/2 in 1", "0/1 in 2", "0/2 in 3", "0/3 in 4", "0/1 in 5"],
            ["1/2 in 1", "1/2 in 3", "1/3 in 4"],
            ["2/3 in 4"],
        ]
    ):
        kept = hvdrun("logs", "it", "--rank", rank, env=env).check().stdout
        filed = (tmp_path / f"logs/rank.{rank}/stdout").read_text()
        for text in ("\n".join(result.out(rank)), kept, filed):
            assert re.findall(r"is (\d/\d in \d)", text) == places
    # The two that were dismissed ran beside the new rank 0, and beside each other.
    assert sorted(re.findall(r"\[(\d)\]<stdout>:dismissed", result.stdout)) == ["1", "2"]
    changes = [line.removeprefix("hvdrun: ") for line in result.messages if ": size " in line]
    assert [(line.split(" in ")[0], line.split(" s: ")[1]) for line in changes] == [
        ("size 2 -> 1", "rank 0 on localhost was killed by SIGKILL"),
        ("size 1 -> 2", "1 worker joined on localhost"),
        ("size 2 -> 3", "1 worker joined on 127.0.0.1"),
        ("size 3 -> 1", "localhost is no longer listed"),
    ]
    assert [each["text"] for each in status["events"] if each["kind"] == "resized"] == changes[:3]
    assert [(rank["host"], rank["local_rank"]) for rank in status["ranks"]] == [
        ("localhost", 1),
        ("localhost", 0),
        ("127.0.0.1", 0),
    ]
    assert status["live"]


def test_a_forced_stop_allows_no_grace_period(tmp_path):
    env = {"HVDRUN_STATE_DIR": tmp_path}
    options = ["-np", 2, "--min-np", 1, "--name=it", "--grace-period=1h"]
    script = "trap '' TERM; echo ready; exec sleep 600"
    with start_hvdrun(*options, "sh", "-c", script, env=env) as launch:
        launch.wait_for("ready", count=2)
        hvdrun("stop", "--force", "it", env=env).check()
        assert "killing what still runs" in launch.finish().check(143).stderr


def test_pods_whose_names_resolve_late_join_then(make_hosts):
    hosts = make_hosts(2)
    script = "echo host1; echo worker-1"
    options = ["--host-discovery-script", script, "--slots-per-host", 1]
    with hosts.start_hvdrun(*options, sys.executable, "-c", FOLLOWER, cwd=HERE) as launch:
        launch.wait_for("is 0/1 in 1")
        hosts.add_name("worker-1", hosts.address("host2"))
        launch.wait_for("1 worker joined on worker-1")


def test_check_looks_at_the_hosts_that_are_listed_now():
    result = hvdrun("check", "--json", "--host-discovery-script", "echo localhost:2").check()
    assert [host["name"] for host in json.loads(result.stdout)["hosts"]] == ["localhost"]


def test_a_job_files_script_is_beside_it(tmp_path):
    (tmp_path / "find").write_text("#!/bin/sh\necho $1")
    (tmp_path / "find").chmod(0o755)
    job = {
        "command": PLACE,
        "elastic": {"discovery_script": "./find localhost", "slots_per_host": 4},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert hvdrun(tmp_path / "job.yaml", "--max-np", 2).check().out(1) == ["1 localhost 1/2"]
