"""--metrics on the launcher, and the limits of the HTTP server that hvdrun ui shares."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import sys
import urllib.parse
from pathlib import Path

import pytest
from job_commands import SLEEPER, detach, status
from support import ROOT, Launch, hvdrun, require, start_hvdrun, wait_until
from support.web import get, metrics_port, promtool, scrape

ANY_PORT = ["--metrics", "127.0.0.1:0"]


@contextlib.contextmanager
def serving(*arguments, **options):
    with start_hvdrun(*ANY_PORT, *arguments, **options) as job:
        job.port = metrics_port(job.wait_for("serving metrics").stderr)
        yield job


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def await_sample(port, series, value):
    def has_it():
        with contextlib.suppress(ConnectionError):
            return scrape(port).get(series) == value

    wait_until(has_it, lambda: f"{series} {value} in {scrape(port)}", period=0.1)


def test_any_command_has_metrics_and_a_name_cannot_break_them():
    with serving("--name", b'a"b\\c\xff', "-np", 2, *SLEEPER) as job:
        await_sample(job.port, 'hvdrun_job_ranks{state="running"}', 2)
        info = f'hvdrun_job_info{{id="{status()["id"]}",name="a\\"b\\\\c\ufffd",version='
        assert [series for series in scrape(job.port) if series.startswith(info)]
        assert get(job.port, "/").status == 404
        assert get(job.port, "/metrics", "POST").status == 405
        assert get(job.port, "/metrics", "HEAD").text == ""


def test_a_waiting_job_serves_once_the_job_before_it_frees_the_port(tmp_path):
    gate = tmp_path / "gate"
    script = 'until [ -e "$0" ]; do sleep 0.05; done'
    with serving("--name", "first", "-np", 1, "sh", "-c", script, gate) as first:
        address = f"127.0.0.1:{first.port}"
        refused = hvdrun("--metrics", address, "-np", 1, "true").check(2)
        assert f"--metrics: cannot listen on port {first.port}" in refused.stderr
        await_sample(first.port, 'hvdrun_job_state{state="running"}', 1)
        with serving("--after", "first", "-np", 1, "true") as waiting:
            await_sample(waiting.port, 'hvdrun_job_state{state="waiting"}', 1)
        detach("--after", "first", "--metrics", address, "-np", 3, *SLEEPER)
        gate.touch()
        first.finish().check()
    await_sample(first.port, 'hvdrun_job_ranks{state="running"}', 3)


@pytest.mark.slow
def test_a_launcher_that_takes_over_serves_at_the_same_address():
    port = free_port()
    job = detach("--metrics", f"127.0.0.1:{port}", "-np", 2, *SLEEPER)
    os.kill(status(job)["pid"], signal.SIGKILL)
    wait_until(lambda: status(job)["state"] == "lost", "the launcher's end")
    with start_hvdrun("attach", job):
        await_sample(port, 'hvdrun_job_ranks{state="running"}', 2)


@pytest.mark.parametrize("address", ["9400", "localhost", "::1", "localhost:port"])
def test_an_address_needs_a_host_and_a_port(address):
    result = hvdrun("--metrics", address, "-np", 1, "true").check(2)
    assert re.search("--metrics: (expected HOST:PORT|the port)", result.stderr)


def connect(stack, port, sent=b""):
    client = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
    client.sendall(sent)
    return client


def answer_to(client):
    with contextlib.suppress(ConnectionResetError):
        return client.recv(4096)
    return b""


def test_clients_that_misbehave_hold_up_neither_a_scrape_nor_the_job():
    with serving("-np", 1, *SLEEPER) as job, contextlib.ExitStack() as stack:
        job.wait_for("pid")
        descriptors = Path(f"/proc/{job.process.pid}/fd")
        before = len(list(descriptors.iterdir()))
        for sent in (
            b"\x16\x03\x01\x00\xff" * 9,
            b"GET /metrics HTTP/1.1\r\nX: " + b"x" * 40000,
            b"GET /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\nx",
        ):
            assert answer_to(connect(stack, job.port, sent))[:12] in (b"HTTP/1.1 400", b"")
        for sent in [b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n"] * 100:
            connect(stack, job.port, sent)
        assert scrape(job.port)['hvdrun_job_state{state="running"}'] == 1
        assert len(list(descriptors.iterdir())) < before + 80
        job.process.send_signal(signal.SIGTERM)
        job.finish().check(143)


@pytest.mark.slow
def test_a_client_that_never_finishes_its_request_is_disconnected():
    with serving("-np", 1, *SLEEPER) as job, contextlib.ExitStack() as stack:
        assert answer_to(connect(stack, job.port, b"GET /metrics HTTP/1.1\r\n")) == b""


@pytest.mark.slow
def test_the_alert_rules_pass_their_tests():
    promtool("check", "rules", ROOT / "deploy/prometheus/alerts.yaml")
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yaml"))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "with_series"), [(256, 256), (257, 0)])
def test_a_large_job_has_no_series_for_each_rank(size, with_series):
    with serving("-np", size, *SLEEPER) as job:
        job.wait_for("pid", count=size)
        cpu = 'hvdrun_job_rank_cpu_cores{statistic="max"}'
        await_sample(job.port, cpu, 0)
        names = [series.partition("{")[0] for series in scrape(job.port)]
    assert names.count("hvdrun_rank_resident_memory_bytes") == with_series
    assert len([name for name in names if name.startswith("hvdrun_job_")]) <= 43


@contextlib.contextmanager
def prometheus(folder, target):
    """Yields a function that runs a query on a server which has the shipped rules."""
    require(shutil.which("prometheus"), "prometheus, which scripts/test --all installs")
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ROOT / "deploy/prometheus/alerts.yaml")],
        "scrape_configs": [{"job_name": "j", "static_configs": [{"targets": [target]}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    port = free_port()
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]

    def query(expression):
        answer = get(port, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        return json.loads(answer.text)["data"]["result"]

    with Launch(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]) as server:
        server.wait_for("ready to receive web requests")
        yield query


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_real_prometheus_alerts_on_a_straggler_a_stall_and_restarts(tmp_path):
    script = Path(__file__).with_name("paced_training.py")
    flags = ["-np=3", "--restarts=3", "--straggler-time=6", sys.executable, script, "horovod"]
    (tmp_path / "slow.2").write_text("0.2")
    with (
        serving(*flags, cwd=tmp_path) as job,
        prometheus(tmp_path, f"127.0.0.1:{job.port}") as query,
    ):

        def until(expression):
            return wait_until(lambda: query(expression), expression, timeout=240, period=0.5)

        [alert] = until('ALERTS{alertname="HvdrunStraggler"}')
        assert {"rank": "2", "id": status()["id"]}.items() <= alert["metric"].items()
        assert len(until("0 < hvdrun_rank_steps_per_second < 5")) == 3
        assert not query('ALERTS{alertname!="HvdrunStraggler"}')
        promtool("check", "metrics", input=get(job.port, "/metrics").text)
        (tmp_path / "stall.1").touch()
        until('ALERTS{alertname="HvdrunJobStalled"}')
        (tmp_path / "stall.1").unlink()
        for failures in (1, 2, 3):
            (tmp_path / "kill.0").touch()
            until(f"hvdrun_job_failures_total == {failures}")
        until('ALERTS{alertname="HvdrunRepeatedRestarts", alertstate="firing"}')
        until('hvdrun_job_time_seconds{part="lost"} > 0')
