import signal
import socket
import time

import pytest
from support import hvdrun, wait_until
from support.agents import Agent
from support.web import get, metrics_port, promtool, scrape


@pytest.fixture
def agent(authority):
    with Agent(authority, "--slots", 4, "--gpus", "none", "--metrics", "127.0.0.1:0") as running:
        running.metrics = metrics_port(running.so_far().stderr)
        yield running


def await_metrics(agent, **expected):
    def now():
        values = scrape(agent.metrics)
        return {name: values[f"hvdrun_agent_{name}"] for name in expected}

    wait_until(lambda: now() == expected, lambda: f"{expected}, not {now()}", period=0.1)


def test_an_agent_counts_its_slots_jobs_and_refusals(agent, hold):
    job = hold(agent, "-np", 3)
    agent.hvdrun("-np", 2, "true").check(125)
    with socket.create_connection(("127.0.0.1", agent.port)) as caller:
        caller.sendall(b"GET / HTTP/1.1\r\n\r\n")
        agent.wait_for("no TLS")
    await_metrics(agent, slots=4, free_slots=1, gpus=0, jobs=1, jobs_started_total=1, draining=0)
    await_metrics(agent, jobs_refused_total=1, tls_failures_total=1)
    assert scrape(agent.metrics)["hvdrun_agent_certificate_expiry_time_seconds"] > time.time()
    with agent.start_hvdrun("--queue", "-np", 2, "true"):
        await_metrics(agent, queued_jobs=1, jobs_refused_total=1)
    agent.process.send_signal(signal.SIGTERM)
    await_metrics(agent, draining=1)
    job.release()


def test_an_agent_whose_metrics_have_no_port_does_not_start(agent, authority):
    options = ["--listen", "127.0.0.1:0", "--credentials", authority.host(), "--allow-root"]
    result = hvdrun("agent", *options, "--metrics", f"127.0.0.1:{agent.metrics}").check(2)
    assert f"--metrics: cannot listen on port {agent.metrics}" in result.stderr


@pytest.mark.slow
def test_promtool_accepts_an_agents_metrics(agent):
    promtool("check", "metrics", input=get(agent.metrics, "/metrics").text)
