"""`hvdrun attach`, and a job that outlives its launcher."""

import json
import os
import signal
import stat
import subprocess
import sys

import control_stress
import endless_training
import pytest
from control_faults import ROUTES, Training, await_end
from job_commands import SLEEPER, kinds_of_events, pids_by_rank, status
from support import hvdrun, is_running, start_hvdrun, wait_until


def detach(*arguments, **options):
    return hvdrun("--detach", *arguments, **options).check().stdout.strip()


def kill_launcher(record):
    os.kill(record["pid"], signal.SIGKILL)
    await_end(record["pid"])


def await_output(job, text, count=1):
    def logs():
        result = hvdrun("logs", job).check()
        return result if result.stdout.count(text) >= count else None

    return wait_until(logs, f"{count} of {text!r}")


def milestones(job):
    """A busy machine is slow to log in, which adds other events."""
    return [kind for kind in kinds_of_events(status(job)) if kind not in ("waiting", "reconnected")]


def without_repeats(lines):
    """What a launcher was writing as it died comes again."""
    return list(dict.fromkeys(lines))


def test_attach_follows_a_job_and_leaving_it_stops_nothing(tmp_path):
    script = "echo out; echo err >&2; until [ -e go ]; do sleep 0.02; done; echo late; exit 9"
    job = detach("sh", "-c", script, cwd=tmp_path)
    with start_hvdrun("attach") as first:
        first.wait_for("err", count=2)
        first.process.send_signal(signal.SIGINT)
        first.finish().check(-signal.SIGINT)
    with start_hvdrun("attach", job) as second:
        second.wait_for("out", count=2)
        (tmp_path / "go").touch()
        result = second.finish().check(9)
    assert (result.out(0), result.err(0)) == (["out", "late"], ["err"])
    assert result.messages[-1].endswith("exited with status 9")
    assert hvdrun("attach", job).check(9).stdout == result.stdout


@pytest.mark.parametrize(
    ("cluster", "kind"),
    [
        pytest.param(route, kind, marks=[] if kind == "static" else pytest.mark.slow)
        for route in ROUTES
        for kind in ("static", "elastic")
    ],
    indirect=["cluster"],
)
def test_attach_takes_over_twice_and_the_job_never_notices(cluster, kind, tmp_path, undisturbed):
    training = Training(tmp_path, kind == "elastic")
    job = cluster.detach("--output-filename", tmp_path / "logs", *training.command)
    training.reach(1)
    kill_launcher(cluster.record(job))
    training.go(1)
    pids = training.reach(2)
    assert "hvdrun attach" in cluster.record(job)["report"]
    with cluster.hosts.start_hvdrun("attach", job) as attached:
        attached.wait_for("step 20", count=3)
    kill_launcher(cluster.record(job))
    training.go(2)
    await_end(*pids)
    result = cluster.hosts.hvdrun("attach", job).check()
    assert [without_repeats(result.out(rank)) for rank in range(3)] == [undisturbed] * 3
    in_file = (tmp_path / "logs/rank.1/stdout").read_text().splitlines()
    assert without_repeats(in_file) == [f"[1]<stdout>:{line}" for line in undisturbed]
    assert milestones(job) == ["started", "taken over", "taken over", "succeeded"]


def test_a_failure_without_a_launcher_is_restarted_with_the_jobs_own_variables(
    cluster, tmp_path, store
):
    training = Training(tmp_path)
    script = 'echo "$GIVEN ${LATER-unset} $HVDRUN_ATTEMPT"; exec "$@"'
    command = ["--restarts=1", "-x", "GIVEN=first-secret", "sh", "-c", script, "sh"]
    job = cluster.detach(*command, *training.command, env={"FROM_THE_START": "second-secret"})
    pids = training.reach(1)
    state = store / job / "launcher.1"
    assert stat.S_IMODE(state.stat().st_mode) == 0o600 and b"-secret" not in state.read_bytes()
    kill_launcher(cluster.record(job))
    training.go(1, "fail 2")
    training.go(2)
    await_end(*pids)
    result = cluster.hosts.hvdrun("attach", job, env={"LATER": "set"}).check()
    assert "rank 2 on host2 exited with status 7" in result.stderr
    assert "first-secret unset 2" in result.out(1) and result.out(1)[-1].endswith("second-secret")
    assert [path.read_bytes() for path in (store / job).glob("launcher.*")] == [b""]


def test_an_elastic_job_waits_for_a_launcher_and_then_recovers(cluster, tmp_path, undisturbed):
    training = Training(tmp_path, elastic=True)
    job = cluster.detach(*training.command)
    pids = training.reach(1)
    kill_launcher(cluster.record(job))
    training.go(1, "fail 2")
    await_end(pids[2])
    with cluster.hosts.start_hvdrun("attach", job) as attached:
        attached.wait_for("size 3 -> 2")
        assert training.reach(2, ranks=2) == pids[:2]
        training.go(2)
        assert attached.finish().check().out(0)[-1] == undisturbed[-1]


def test_a_former_launcher_that_wakes_up_can_do_nothing(cluster, tmp_path, undisturbed):
    training = Training(tmp_path)
    with cluster.start("--restarts=3", "--name=first", *training.command) as former:
        training.reach(1)
        former.process.send_signal(signal.SIGSTOP)
        # The new launcher is on one of the job's own hosts.
        with cluster.hosts.start_hvdrun("attach", "--take-over", "first", on="host2") as attached:
            attached.wait_for("a new launcher on host2 has taken over from the one on head")
            former.process.send_signal(signal.SIGTERM)
            former.process.send_signal(signal.SIGCONT)
            assert "another launcher has taken over" in former.finish().check(125).stderr
            training.go(1)
            training.go(2)
            result = attached.finish().check()
    assert [without_repeats(result.out(rank)) for rank in range(3)] == [undisturbed] * 3
    assert milestones("first") == ["started", "taken over", "succeeded"]


def test_another_machine_takes_over_localhost_once_the_record_is_stale(cluster, store):
    hosts = cluster.hosts
    job = hosts.hvdrun("--detach", *SLEEPER, on="host1").check().stdout.strip()
    [pid] = pids_by_rank(await_output(job, "pid"))
    kill_launcher(cluster.record(job))
    assert "ssh host1" in hosts.hvdrun("stop", job).check(125).stderr
    path = store / job / "record.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps({**record, "updated": record["updated"] - 160}))
    assert hosts.hvdrun("stop", job).check().stdout == f"{job} stopped\n"
    assert not is_running(pid)


def test_a_takeover_that_reaches_no_host_leaves_the_job_as_it_was(cluster):
    job = cluster.detach(*SLEEPER)
    pids = pids_by_rank(await_output(job, "pid", count=3))
    kill_launcher(cluster.record(job))
    cluster.cut_off_launcher()
    assert "no host answers" in cluster.hosts.hvdrun("attach", job).check(125).stderr
    cluster.mend()
    assert all(map(is_running, pids)) and cluster.record(job)["state"] == "lost"
    assert cluster.hosts.hvdrun("stop", job).check().stdout == f"{job} stopped\n"


def test_a_job_that_was_being_stopped_is_neither_a_success_nor_restarted(tmp_path):
    source = """if True:
        import os, signal, time
        signal.signal(signal.SIGTERM, lambda *_: print("saving", flush=True))
        print("pid", os.getpid(), flush=True)
        while not os.path.exists("go"): time.sleep(0.01)
    """
    job = detach("--restarts=1", sys.executable, "-c", source, cwd=tmp_path)
    [pid] = pids_by_rank(await_output(job, "pid"))
    record = status(job)
    os.kill(record["pid"], signal.SIGTERM)
    await_output(job, "saving")
    kill_launcher(record)
    (tmp_path / "go").touch()
    await_end(pid)
    assert without_repeats(hvdrun("attach", job).check(143).out(0)) == [f"pid {pid}", "saving"]


def test_a_job_that_nobody_takes_over_in_time_ends_and_is_not_restarted():
    job = detach("--restarts=1", "--failure-timeout=0.5", "--orphan-timeout=0.5", *SLEEPER)
    [pid] = pids_by_rank(await_output(job, "pid"))
    kill_launcher(status(job))
    await_end(pid)
    assert "within --orphan-timeout" in hvdrun("attach", job).check(125).stderr
    assert (status(job)["state"], status(job)["attempt"]) == ("failed", 1)


def test_a_state_of_another_version_is_named_and_fences_nobody(store):
    job = detach(*SLEEPER)
    state = store / job / "launcher.1"
    state.write_bytes(b"hvdrun 9.9 (protocol 99)\n")
    refusal = hvdrun("attach", "--take-over", job).check(125).stderr
    assert "runs under hvdrun 9.9" in refusal and not (store / job / "launcher.2").exists()
    assert hvdrun("stop", job).check().stdout == f"{job} stopped\n"


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(ROUTES)))
def test_a_job_survives_a_mix_of_faults(number):
    tally = control_stress.run(0, [number])
    assert tally["failed"] == 0 and sum(tally.values()) > control_stress.FAULTS_PER_JOB


def test_a_machine_without_a_route_harms_neither_a_live_launcher_nor_a_later_takeover(cluster):
    hosts = cluster.hosts
    options = ["--detach", "--failure-timeout=1", "-H", "localhost"]
    job = hosts.hvdrun(*options, *SLEEPER, on="host1").check().stdout.strip()
    [pid] = pids_by_rank(await_output(job, "pid"))
    cluster.cut_off_launcher()
    assert "does not reach host1" in hosts.hvdrun("attach", "--take-over", job).check(125).stderr
    assert hosts.hvdrun("status", job, on="host1").check().messages == []
    kill_launcher(cluster.record(job))
    assert hosts.hvdrun("stop", job, on="host1").check().stdout == f"{job} stopped\n"
    assert not is_running(pid)


def test_a_host_whose_ranks_had_succeeded_is_not_missed(cluster, tmp_path):
    script = "echo pid $$; [ $HOROVOD_RANK = 0 ] || until [ -e go ]; do sleep 0.02; done"
    job = cluster.detach("--restarts=1", "sh", "-c", script, cwd=tmp_path)
    await_output(job, "pid", count=3)
    wait_until(lambda: status(job)["ranks"][0]["state"] == "exited", "rank 0 to exit")
    cluster.hosts.kill("host1", lambda each: "--internal-agent" in (each / "cmdline").read_text())
    # The record is written after the state.
    wait_until(lambda: "warning" in kinds_of_events(status(job)), "the loss to be recorded")
    kill_launcher(cluster.record(job))
    (tmp_path / "go").touch()
    assert cluster.hosts.hvdrun("attach", job).check().stdout.count("pid") == 3


def test_input_that_is_cut_short_by_a_takeover_does_not_pass_for_the_whole(cluster):
    script = "read first; echo $first; wc -l"
    options = {"stdin": subprocess.PIPE, "bufsize": 0}
    with cluster.start("--name=reader", "--restarts=1", "sh", "-c", script, **options) as former:
        former.process.stdin.write(b"one\n")
        former.wait_for("one")
        result = cluster.hosts.hvdrun("attach", "--take-over", "reader").check(125)
        former.process.stdin.close()
    assert "the rest of which was lost" in result.messages[-1] and set(result.out(0)) == {"one"}


@pytest.mark.slow
@pytest.mark.parametrize(("then", "code"), [("wc -c", 125), ("true", 0)])
def test_a_pipe_that_is_still_empty_at_a_takeover_does_not_pass_for_an_empty_input(
    cluster, then, code, tmp_path
):
    script = f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.02; done; {then}"
    with cluster.start("--name=reader", "sh", "-c", script, stdin=subprocess.PIPE) as former:
        former.wait_for("ready", count=3)
        with cluster.hosts.start_hvdrun("attach", "--take-over", "reader") as attached:
            attached.wait_for("has taken over")
            (tmp_path / "go").touch()
            assert attached.finish().check(code).out(0) == ["ready"]
        former.process.stdin.close()


@pytest.mark.slow
def test_a_live_launcher_is_left_alone_although_the_record_is_its_predecessors(cluster, store):
    hosts = cluster.hosts
    options = ["--detach", "--failure-timeout=600"]
    job = hosts.hvdrun(*options, *SLEEPER, on="host1").check().stdout.strip()
    await_output(job, "pid")
    path = store / job / "record.json"
    old = json.loads(path.read_text())
    kill_launcher(cluster.record(job))
    with hosts.start_hvdrun("attach", job, on="host1") as attached:
        attached.wait_for("has taken over")
    wait_until(lambda: json.loads(path.read_text())["pid"] != old["pid"], "the new record")
    launcher = json.loads(path.read_text())["pid"]
    # It is as if the second launcher had never been able to write the record.
    os.kill(launcher, signal.SIGSTOP)
    new = path.read_text()
    path.write_text(json.dumps({**old, "updated": old["updated"] - 160}))
    os.utime(store / job / "launcher.2", (0, 0))
    result = hosts.hvdrun("stop", job)
    path.write_text(new)
    os.kill(launcher, signal.SIGCONT)
    assert "is still connected" in result.check(125).stderr
    hosts.hvdrun("stop", job, on="host1").check()


def test_a_host_that_has_grown_keeps_its_workers(tmp_path):
    (tmp_path / "hosts").write_text("localhost:1")
    options = ["--host-discovery-script", f"sleep 0.3; cat {tmp_path}/hosts", "-np", 1]
    job = detach(*options, sys.executable, endless_training.__file__, tmp_path, "elastic")
    await_output(job, "step 1 ")
    (tmp_path / "hosts").write_text("localhost:2")
    await_output(job, "size 1 -> 2")
    wait_until(lambda: len(list(tmp_path.glob("alive.2.*"))) == 2, "both ranks to train")
    kill_launcher(status(job))
    with start_hvdrun("attach", job) as attached:
        lines = attached.wait_for("has taken over").stdout.count("line")
        attached.wait_for("line", count=lines + 400)
        (tmp_path / "enough").touch()
        assert attached.finish().check().stderr.count("size") == 1
