"""What users stored with a released hvdrun opens whole.

The release wrote `jobs/`, and its `--dry-run` wrote each `*.resolved.yaml`, with the job file in
/srv/jobs. Never write those again with a later version.
"""

import json
import re
import shutil

import pytest
import releases
import yaml
from releases import V1
from support import Launch, hvdrun, require
from support.agents import Agent, Authority


def ids(path):
    return path.name


def assert_contains(actual, stored):
    """A later version may add keys, but must not drop or change one."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in actual
            assert_contains(actual[key], value)
    elif isinstance(stored, list):
        for pair in zip(actual, stored, strict=True):
            assert_contains(*pair)
    else:
        assert actual == stored


@pytest.mark.parametrize("stored", sorted((V1 / "jobs").iterdir()), ids=ids)
def test_a_job_record_and_its_logs(stored, tmp_path):
    (tmp_path / "jobs").mkdir(mode=0o700)
    shutil.copytree(stored, tmp_path / "jobs" / stored.name)

    def ask(*words):
        result = hvdrun(*words, env={"HVDRUN_STATE_DIR": tmp_path}).check()
        assert result.stderr == ""
        return result.stdout

    record = json.loads((stored / "record.json").read_bytes())
    assert_contains(json.loads(ask("status", stored.name, "--json")), record)
    assert [job["id"] for job in json.loads(ask("jobs", "--json"))] == [stored.name]
    assert record["state"] in ask("status", stored.name)
    assert re.search(r"^Goodput +unknown$", ask("status", stored.name), re.M)
    assert "Goodput: unknown" in ask("status", stored.name, "--watch")
    output = (stored / "output.0").read_text()
    assert ask("logs", stored.name) == output
    of_rank_1 = [line for line in output.splitlines() if line.startswith("[1]<")]
    assert ask("logs", stored.name, "--rank", 1).splitlines() == of_rank_1 != []


@pytest.mark.parametrize("resolved", sorted(V1.glob("job_files/*.resolved.yaml")), ids=ids)
def test_a_job_file_means_the_same_job(resolved):
    expected = yaml.safe_load(resolved.read_text())
    for file in (resolved, resolved.with_name(resolved.name.replace(".resolved", ""))):
        shown = hvdrun(file, "--dry-run").check().stdout.replace(str(file.parent), "/srv/jobs")
        assert_contains(yaml.safe_load(shown), expected)


def check_agent_configuration(authority):
    configuration = shutil.copy(V1 / "agent/agent.yaml", authority.directory.parent)
    with Agent(authority, "--config", configuration) as agent:
        assert agent.hvdrun("-np", 3, "echo", "ran").check().out(2) == ["ran"]
        assert "its agent has 3" in agent.hvdrun("-H", "localhost:4", "true").check(125).stderr
        assert "no jobs from bob" in agent.hvdrun("-np", 1, "true", user="bob").check(125).stderr


def test_an_agent_configuration(tmp_path):
    check_agent_configuration(Authority(tmp_path / "credentials"))


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_credentials(tmp_path):
    """The release makes them anew, because no private key may be in the repository."""
    require(releases.has_commit(releases.VERSION_1), "the repository's history")
    released = releases.install(releases.VERSION_1) / "bin/hvdrun"
    folder = tmp_path / "credentials"
    command = [released, "credentials", folder, "--hosts", "localhost", "--users", "alice"]
    with Launch(command) as making:
        making.finish().check()
    stored = {path: path.read_bytes() for path in folder.rglob("*.pem")}
    assert len(stored) >= 3

    # This issues bob's file under the stored authority, and the agent then has to trust it.
    check_agent_configuration(Authority(folder))
    assert {path: path.read_bytes() for path in stored} == stored
