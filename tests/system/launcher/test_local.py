"""Jobs on one machine: output, failures, signals, and what is left afterwards."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import Launch, hvdrun, is_running, start_hvdrun, wait_until
from support.processes import find_processes, parent_of

# Prints its own id, and that of a daemon in another session. Both ignore SIGTERM.
STUBBORN = "trap '' TERM; (setsid sleep 600 & echo pid $!); echo pid $$; exec sleep 600"


def pids_in(result):
    return [int(pid) for pid in re.findall(r"pid (\d+)", result.stdout)]


def peak_memory(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def test_workers_get_horovods_rank_variables():
    names = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "HOSTNAME"]
    script = "echo " + " ".join(f"$HOROVOD_{name}" for name in names) + " $NCCL_SOCKET_IFNAME"
    result = hvdrun("-H", "localhost:2,127.0.0.1:1", "sh", "-c", script, env={"HOROVOD_RANK": 9})
    assert [result.check().out(rank) for rank in range(3)] == [
        ["0 3 0 2 0 2 localhost lo"],
        ["1 3 1 2 0 1 localhost lo"],
        ["2 3 0 1 1 2 127.0.0.1 lo"],
    ]
    assert result.messages == []


def test_lines_of_many_ranks_stay_whole_and_in_order():
    source = """if True:
        import os
        mark = os.environ["HOROVOD_RANK"].encode()
        for number in range(300):
            os.write(1, b"%d " % number)
            os.write(1, mark * (number * 300) + b"\\n")
        os.write(2, b"\\xff\\x00 10%\\r20%\\rno end")
    """
    result = hvdrun("-np", 4, sys.executable, "-Sc", source).check()
    for rank in range(4):
        assert result.out(rank) == [f"{n} " + str(rank) * (n * 300) for n in range(300)]
        assert result.err(rank) == ["\udcff\0 10%", "20%", "no end"]


def test_log_files_and_timestamps(tmp_path):
    options = ["--output-filename", tmp_path / "logs", "-prefix-timestamp"]
    result = hvdrun("-np", 11, *options, "sh", "-c", "echo out; echo err >&2").check()
    line = (tmp_path / "logs/rank.03/stdout").read_text()
    assert re.fullmatch(r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}\[3\]<stdout>:out\n", line)
    assert line in result.stdout
    assert (tmp_path / "logs/rank.10/stderr").read_text().endswith("[10]<stderr>:err\n")


def test_a_full_disk_gives_one_warning(tmp_path):
    (tmp_path / "rank.0").mkdir()
    (tmp_path / "rank.0/stdout").symlink_to("/dev/full")
    result = hvdrun("-np", 1, "--output-filename", tmp_path, "seq", 100000).check()
    assert len(result.out(0)) == 100000
    assert len(result.messages) == 1 and "No space left" in result.messages[0]


def test_a_stalled_reader_slows_the_writer_and_nothing_else():
    options = ["-np", 2, "--failure-timeout", 2, "sh", "-c", "yes $(seq -s, 300) | head -c 100M"]
    with start_hvdrun(*options, stdout=subprocess.PIPE) as job:
        with pytest.raises(subprocess.TimeoutExpired):
            job.process.wait(4)
        pid = job.process.pid
        [agent] = find_processes(lambda process: parent_of(process.name) == pid)
        assert max(peak_memory(pid), peak_memory(agent)) < 50 << 20
        total = sum(map(len, iter(lambda: job.process.stdout.read(1 << 20), b"")))
        assert job.finish().check().messages == [] and total > 200 << 20


def test_a_closed_output_ends_the_job():
    with start_hvdrun("-np", 2, "yes", stdout=subprocess.PIPE) as job:
        job.process.stdout.close()
        job.finish().check(141)


@pytest.mark.parametrize(
    ("ending", "status", "cause"),
    [("exit 3", 3, "exited with status 3"), ("kill -KILL $$", 137, "was killed by SIGKILL")],
)
def test_the_first_failure_ends_the_job(ending, status, cause):
    script = f"[ $HOROVOD_RANK = 1 ] && {{ echo why >&2; {ending}; }}; sleep 600"
    result = hvdrun("-np", 3, "sh", "-c", script).check(status)
    assert result.stderr.splitlines() == [
        "[1]<stderr>:why",
        "hvdrun: the standard error of rank 1 on localhost ends with:",
        "  | why",
        f"hvdrun: error: rank 1 on localhost {cause}",
    ]


def test_commands_that_cannot_run_get_one_message(tmp_path):
    (tmp_path / "train.sh").write_text("echo")
    for command, status, text in [
        ("no-such-program", 127, "command not found: 'no-such-program'"),
        ("./train.sh", 126, "put its interpreter before it"),
    ]:
        result = hvdrun("-H", "localhost:2,127.0.0.1:2", command, cwd=tmp_path).check(status)
        assert len(result.stderr.splitlines()) == 1 and text in result.stderr
    (tmp_path / "dos").write_bytes(b"#!/bin/sh\r\n")
    (tmp_path / "dos").chmod(0o755)
    assert "CRLF" in hvdrun("-np", 1, "./dos", cwd=tmp_path).check(126).stderr


def test_daemons_end_with_a_successful_job():
    result = hvdrun("-np", 2, "sh", "-c", "(setsid sleep 600 & echo pid $!)").check()
    assert len(pids_in(result)) == 2 and not any(map(is_running, pids_in(result)))


@pytest.mark.parametrize("victim", ["launcher", "agent"])
def test_no_worker_outlives_a_sigkill(victim):
    with start_hvdrun("-np", 2, "--grace-period=1", "sh", "-c", STUBBORN) as job:
        pids = pids_in(job.wait_for("pid", count=4))
        agent = parent_of(parent_of(pids[-1]))
        assert parent_of(agent) == job.process.pid
        assert b"hvdrun" not in Path(f"/proc/{parent_of(pids[-1])}/cmdline").read_bytes()
        os.kill(agent if victim == "agent" else job.process.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, [agent, *pids])), "every process to end")
        if victim == "agent":
            assert "lost the host localhost" in job.finish().check(125).stderr


def test_sigterm_allows_a_checkpoint_even_behind_a_shell():
    source = """if True:
        import signal, time
        signal.signal(signal.SIGUSR1, lambda *_: print("usr1"))
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1.5), print("saved"), exit()))
        print("ready")
        time.sleep(600)
    """
    wrapper = ["sh", "-c", 'trap "" USR1; "$0" -c "$1"; true', sys.executable, source]
    with start_hvdrun("-np", 2, *wrapper) as job:
        job.wait_for("ready", count=2)
        job.process.send_signal(signal.SIGUSR1)
        job.wait_for("usr1", count=2)
        job.process.terminate()
        assert job.finish().check(143).out(1) == ["ready", "usr1", "saved"]


def test_the_grace_period_and_a_second_ctrl_c_end_stubborn_workers():
    with start_hvdrun("-np", 1, "--grace-period=0.2", "sh", "-c", STUBBORN) as job:
        pids = pids_in(job.wait_for("pid", count=2))
        job.process.terminate()
        assert "killing what still runs: rank 0" in job.finish().check(143).stderr
    with start_hvdrun("-np", 1, "--grace-period=1h", "sh", "-c", "trap '' INT;" + STUBBORN) as job:
        pids += pids_in(job.wait_for("pid", count=2))
        job.process.send_signal(signal.SIGINT)
        job.wait_for("Ctrl-C again")
        job.process.send_signal(signal.SIGINT)
        job.finish().check(130)
    assert not any(map(is_running, pids))


def test_workers_start_with_the_users_limits_and_nothing_of_ours():
    script = "ulimit -n; grep -E 'Sig(Blk|Ign)' /proc/self/status | cut -f2; ls /proc/self/fd"
    command = ["sh", "-c", 'ulimit -Sn 64; exec hvdrun -np 40 bash -c "$0" <&-', script]
    with Launch(command) as job:
        lines = job.finish().check().out(39)
    assert lines == ["64", "0" * 16, "0" * 16, "0", "1", "2", "3"]


def test_a_call_travels_to_every_host_and_its_results_come_back(hosts, tmp_path):
    request = os.urandom(5_000_000)
    (tmp_path / "request").write_bytes(request)
    script = """
        { cat "$HVDRUN_CALL_REQUEST"; echo $HOROVOD_RANK; } >"$HVDRUN_CALL_RESULT"
        touch done.$HOROVOD_RANK
        [ $HOROVOD_RANK = 2 ] || exit 0
        until [ -e done.0 ] && [ -e done.1 ]; do sleep 0.01; done; exit 4
    """
    options = ["--call-dir", tmp_path, "-H", "head:1,host1:2"]
    hosts.hvdrun(*options, "sh", "-c", script, cwd=tmp_path).check(4)
    for rank in range(3):
        assert (tmp_path / f"result.{rank}").read_bytes() == request + b"%d\n" % rank
    assert (tmp_path / "failure").read_text() == "rank 2 on host1 exited with status 4\n"
    assert (tmp_path / "failed_rank").read_text() == "2\n"
