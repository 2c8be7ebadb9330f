"""What `hvdrun ui` serves, and to whom. test_ui_in_a_browser.py has the page."""

import os
import re
import signal
import socket
from pathlib import Path

import pytest
from job_commands import SLEEPER, detach, jobs, status
from support import hvdrun
from support.web import get
from ui_server import Ui, add_large_job, add_released_jobs


@pytest.fixture
def ui():
    with Ui() as running:
        yield running


def test_jobs_need_the_token_and_a_name_of_loopback(ui):
    right = f"Bearer {ui.token}"
    for host in ("localhost:1", "127.0.0.1", "[::1]:8080"):
        assert get(ui.port, "/api/jobs", Authorization=right, Host=host).status == 200
    for host in ("rebound.example", "localhost.example:80", "127.0.0.1.example", ""):
        for path in ("/", "/api/jobs"):
            assert get(ui.port, path, Authorization=right, Host=host).status == 403
    for wrong in ("", "Bearer ", right[:-1], right[:-1] + "x", right + "0"):
        assert get(ui.port, "/api/jobs", Authorization=wrong).status == 403
    assert get(ui.port, f"/api/jobs?token={ui.token}").status == 403
    for path in ("/../record.json", "//api/jobs", "/%2e%2e/etc/passwd"):
        assert get(ui.port, path).status == 404


def test_it_listens_on_loopback_and_its_token_stays_out_of_sight(ui):
    listening = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    own = {row[1] for row in listening if row[1].endswith(f":{ui.port:04X}") and row[3] == "0A"}
    assert own == {f"{socket.htonl(0x7F000001):08X}:{ui.port:04X}"}
    assert ui.url == f"http://127.0.0.1:{ui.port}/#token={ui.token}"
    page = get(ui.port, "/")
    assert ui.token not in page.text
    assert page.headers["Referrer-Policy"] == "no-referrer"
    assert page.headers["Content-Security-Policy"].startswith("default-src 'none';")
    assert "unsafe" not in page.headers["Content-Security-Policy"]
    assert "Dan Vanderkam" in get(ui.port, "/LICENSE.txt").text
    with Ui() as other:
        assert other.token != ui.token


def test_an_unknown_job_and_a_port_in_use_are_named(ui):
    assert "there is no job 'nope'" in hvdrun("ui", "nope").check(2).stderr
    assert "there is no job 'nope'" in ui.get("jobs/nope").text
    assert f"port {ui.port}" in hvdrun("ui", "--port", ui.port).check(125).stderr


def test_released_records_open(ui, store):
    ids = add_released_jobs(store)
    assert ui.ask("jobs")["jobs"] == jobs()
    for job in ids:
        assert ui.ask(f"jobs/{job}")["job"] == status(job)
        assert ui.ask(f"jobs/{job}/series")["series"] == {"intervals": [], "means": {}}
        printed = hvdrun("logs", job).check().stdout
        assert ui.ask(f"jobs/{job}/logs")["logs"]["lines"] == printed.splitlines()


def test_logs_are_searched_and_cut_to_size(ui):
    script = "seq 50; printf 'a+b \\377\\n'; head -c 9000 /dev/zero | tr '\\0' x"
    hvdrun("--name", "j", "-np", 2, "sh", "-c", script).check()

    def search(**query):
        return ui.ask("jobs/j/logs", **query)["logs"]

    last = search(grep=":4.$", rank=1, lines=2)
    assert last == {"lines": ["[1]<stdout>:48", "[1]<stdout>:49"], "more": True, "notices": []}
    assert search(rank=0, lines=2, since=0)["lines"] == ["[0]<stdout>:1", "[0]<stdout>:2"]
    assert search(grep=r"a\+b ", merge=1)["lines"] == ["[2x ranks 0-1]<stdout>:a+b \ufffd"]
    assert [len(line) for line in search(grep="xx")["lines"]] == [4099, 4099]
    for query in ({"grep": "("}, {"rank": "x"}, {"lines": 10**6}, {"since": "noon"}):
        response = ui.get("jobs/j/logs", **query)
        assert (response.status, response.text.split(":")[0]) == (400, *query)


@pytest.mark.slow
def test_a_job_whose_launcher_is_suspended_shows_its_record(ui):
    job = detach("-np", 1, *SLEEPER)
    launcher = status(job)["pid"]
    os.kill(launcher, signal.SIGSTOP)
    try:
        answer = ui.ask(f"jobs/{job}")
    finally:
        os.kill(launcher, signal.SIGCONT)
    assert (answer["job"]["state"], answer["job"]["live"]) == ("running", False)
    assert "does not answer" in answer["notice"]
    assert ui.ask(f"jobs/{job}")["notice"] is None


def test_the_series_of_all_ranks_become_a_band_and_means(ui, store):
    start = add_large_job(store)
    series = ui.ask("jobs/large/series", rank=3, **{"from": start + 1200, "to": start + 2400})
    last, means = series["series"]["intervals"][-1], series["series"]["means"]
    band = {"min": 0, "median": 0.5, "max": 0.5, "min_rank": 777, "max_rank": 1023, "chosen": 0.5}
    assert last["waiting"] == band
    assert (last["cpu"]["min"], last["cpu"]["min_rank"], means["cpu"][0]) == (2, 1, None)
    assert means["waiting"][776:778] == pytest.approx([0.3125, 0.0625])


def test_status_of_a_large_job_has_the_failed_rank_even_if_all_ended_alike(store):
    add_large_job(store, failed_rank=500)
    text = hvdrun("status", "large").check().stdout
    assert re.findall(r"^(\d+) +gpu", text, re.M) == [*map(str, range(8)), "500"]
    assert "and 1015 more, which --json lists: exited with status 0" in text
