"""Filters, prefixes, terminals, and rank 0's standard input."""

import hashlib
import os
import socket
import subprocess
import sys

import pytest
from job_commands import status
from pseudo_terminal import on_terminal
from support import Launch, hvdrun, start_hvdrun

BOTH = ["sh", "-c", "echo out $HOROVOD_RANK; echo err $HOROVOD_RANK >&2"]
DEBUGGED = [sys.executable, "-Sc", "import pdb\nx = 41\npdb.set_trace()\nprint('went', 'on')"]


def test_a_filter_hides_ranks_from_the_screen_but_not_from_the_logs(tmp_path):
    result = hvdrun("-np", 4, "--output-ranks", "0,2-3", "--output-filename", tmp_path, *BOTH)
    assert [result.check().out(rank) for rank in range(4)] == [["out 0"], [], ["out 2"], ["out 3"]]
    assert (result.err(1), result.err(2)) == ([], ["err 2"])
    assert (tmp_path / "rank.1/stdout").read_text() == "[1]<stdout>:out 1\n"
    assert hvdrun("logs", "--rank", 1).check().out(1) == ["out 1"]
    assert "has no rank 5" in hvdrun("-np", 1, "--output-ranks", 5, *BOTH).check().stderr
    assert "expected ranks" in hvdrun("--output-ranks", "3-1", *BOTH).check(2).stderr


def test_without_a_prefix_the_bytes_are_the_workers_own(tmp_path):
    script = r"printf '\377\0 10%%\r20%%\r\n\n'"
    assert hvdrun("-np", 1, "--no-prefix", "sh", "-c", script).stdout == "\udcff\0 10%\r20%\r\n\n"
    kept = hvdrun("logs", "--rank", 0).check().stdout
    assert kept == "[0]<stdout>:\udcff\0 10%\r[0]<stdout>:20%\r\n[0]<stdout>:\n"
    (tmp_path / "job.yaml").write_text("{command: x, np: 3, output: {ranks: [1], prefix: false}}")
    (tmp_path / "resolved.yaml").write_text(hvdrun(tmp_path / "job.yaml", "--dry-run").stdout)
    result = hvdrun(tmp_path / "resolved.yaml", *BOTH).check()
    assert (result.stdout, result.stderr) == ("out 1\n", "err 1\n")


@pytest.mark.parametrize("variables", [{}, {"NO_COLOR": 1}, {"TERM": "dumb"}])
def test_a_terminal_gets_colour_unless_it_is_refused(variables):
    with on_terminal("hvdrun", "-np", 2, "echo", "hello", **variables) as terminal:
        for rank in (0, 1):
            prefix = b"[%d]<stdout>:" % rank
            terminal.wait_for(
                (prefix if variables else b"\33[%dm%s\33[0m" % (32 + rank, prefix)) + b"hello"
            )


def test_a_progress_bar_shows_its_latest_state_and_breaks_no_line(tmp_path):
    script = rf"""cd {tmp_path}; await() {{ until [ -e $1 ]; do sleep 0.02; done; }}
        if [ $HOROVOD_RANK = 0 ]; then await a; echo news
        else printf '\r10%%\r20%%'; await b; echo ' done'; fi"""
    with on_terminal("hvdrun", "-np", 2, "sh", "-c", script, NO_COLOR=1) as terminal:
        terminal.wait_for(b"[1]<stdout>:10%\r[1]<stdout>:20%")
        (tmp_path / "a").touch()
        terminal.wait_for(b"20%\r\33[K[0]<stdout>:news\r\n")
        (tmp_path / "b").touch()
        terminal.wait_for(b"news\r\n[1]<stdout>:20% done\r\n")


def test_pdb_works_on_a_terminal():
    with on_terminal("hvdrun", "-np", 1, *DEBUGGED) as terminal:
        terminal.wait_for(b"(Pdb) ")
        terminal.type(b"p x + 1\n")
        terminal.wait_for(b"42\r\n")
        terminal.type(b"c\n")
        terminal.wait_for(b"went on")


def test_pdb_works_through_pipes_on_another_host(hosts):
    with hosts.start_hvdrun("-H", "host1:1", *DEBUGGED, stdin=subprocess.PIPE) as job:
        job.wait_for("(Pdb) ")
        job.process.communicate(b"p x + 1\nc\n", timeout=60)
        assert job.finish().check().out(0)[-2:] == ["(Pdb) 42", "(Pdb) went on"]


def test_only_rank_0_gets_the_input_and_all_of_it(hosts, tmp_path):
    data = os.urandom(3_000_000)
    (tmp_path / "data").write_bytes(data)
    with open(tmp_path / "data") as file:
        result = hosts.hvdrun("-H", "host1:2,host2:1", "sha256sum", stdin=file).check()
    sums = [hashlib.sha256(each).hexdigest() for each in (data, b"", b"")]
    assert [result.out(rank)[0].split()[0] for rank in range(3)] == sums


def test_input_that_nobody_reads_is_left_with_its_writer(tmp_path):
    with open(tmp_path / "data", "w+b") as file:
        file.truncate(1 << 30)
        hvdrun("-np", 1, "sleep", 1, stdin=file).check()
        assert os.lseek(file.fileno(), 0, os.SEEK_CUR) == 0
    with start_hvdrun("-np", 1, "true", stdin=subprocess.PIPE) as job:
        job.finish().check()
        job.process.stdin.close()


@pytest.mark.parametrize("kind", ["file", "pipe", "socket"])
@pytest.mark.parametrize("count", [0, 5, 70_000])
def test_the_next_reader_gets_exactly_what_rank_0_has_not_read(kind, count, tmp_path):
    data = os.urandom(50_000).hex()
    (tmp_path / "data").write_text(data)
    reader = f"hvdrun -np 2 --no-prefix dd bs=1 count={count} status=none; echo; cat"
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if kind == "socket":
            ours.sendall(data.encode())
            ours.shutdown(socket.SHUT_WR)
        script = {"file": "{ %s; } <data", "pipe": "cat data | { %s; }", "socket": "%s"}[kind]
        with Launch(["sh", "-c", script % reader], stdin=theirs, cwd=tmp_path) as shell:
            assert shell.finish().check().stdout.split() == f"{data[:count]} {data[count:]}".split()


def test_a_sweep_runs_every_entry_on_another_host(hosts):
    sweep = "printf 'a\\nb\\nc\\n' | while read name; do hvdrun -H host1:1 echo $name; done"
    assert hosts.run(["sh", "-c", sweep]).check().out(0) == ["a", "b", "c"]


def test_a_restarted_job_reads_on_where_the_last_attempt_stopped():
    script = "read word; echo $word; [ $word = b ]"
    command = ["sh", "-c", 'printf "a\\nb\\nc\\n" | hvdrun -np 1 --restarts 2 sh -c "$0"', script]
    with Launch(command) as job:
        assert job.finish().check().out(0) == ["a", "b"]


def test_what_is_typed_ahead_stays_for_the_shell():
    script = "read -r first; hvdrun -np 1 sleep 0.5; read -r next; echo the shell got $next"
    with on_terminal("sh", "-c", script) as terminal:
        terminal.type(b"one\ntwo\n")
        terminal.wait_for(b"the shell got two")


@pytest.mark.parametrize("selector", ["SelectSelector", "PollSelector", "EpollSelector"])
def test_a_terminal_is_read_for_a_rank_that_waits_in_a_selector(selector):
    source = f"""if True:
        import selectors
        selector = selectors.{selector}()
        selector.register(0, selectors.EVENT_READ)
        selector.select()
        print("got", input())
    """
    wrapped = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-Sc", source]
    with on_terminal("hvdrun", "-np", 1, *wrapped) as terminal:
        terminal.type(b"this\n")
        terminal.wait_for(b"got this")


def test_a_job_in_the_background_of_a_terminal_is_not_suspended(tmp_path):
    worker = f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.02; done; read x; echo got $x"
    script = f'hvdrun -np 1 sh -c "$0" & until [ -e {tmp_path}/go ]; do sleep 0.02; done; fg'
    with on_terminal("bash", "--norc", "-mic", script, worker) as terminal:
        terminal.wait_for(b"stdout>:\33[0mready")
        terminal.type(b"typed\n")
        assert status()["live"]
        (tmp_path / "go").touch()
        terminal.wait_for(b"got typed")
