"""A name or value that starts with a dash is no option, here or in a program that we start."""

import json
import shutil

import pytest
from support import hvdrun

from horovod.runner.elastic.discovery import HostDiscoveryScript


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("name", ["--json", "-h", "--"])
def test_a_job_can_be_asked_for_by_any_name(name, tmp_path):
    env = {"HVDRUN_STATE_DIR": tmp_path}
    hvdrun(f"--name={name}", "-np", 1, "echo", "mine", env=env).check()
    hvdrun("-np", 1, "echo", "a later job", env=env).check()
    assert hvdrun("logs", "--", name, env=env).check().out(0) == ["mine"]
    assert json.loads(hvdrun("status", "--json", "--", name, env=env).stdout)["name"] == name


def test_a_script_in_a_folder_with_a_dash_is_no_option_of_its_interpreter(tmp_path):
    script(tmp_path / "-c/train", "echo ran")
    assert hvdrun("-np", 1, "--", "-c/train", cwd=tmp_path).check().out(0) == ["ran"]


def test_a_discovery_command_is_no_option_of_the_shell(tmp_path, monkeypatch):
    (tmp_path / "-hosts").mkdir()
    monkeypatch.chdir(tmp_path)
    shutil.copy(shutil.which("echo"), tmp_path / "-hosts/echo")
    command = "-hosts/echo localhost:2"
    result = hvdrun("-np", 2, f"--host-discovery-script={command}", "printenv", "HOROVOD_SIZE")
    assert result.check().out(1) == ["2"]
    assert HostDiscoveryScript(command, None).find_available_hosts_and_slots() == {"localhost": 2}


def test_the_remote_hvdrun_is_no_option_of_the_remote_shell(hosts):
    result = hosts.hvdrun("-H", "host1:1", "--remote-hvdrun=-p", "true").check(125)
    assert "there is no hvdrun at -p" in result.stderr


def test_an_environments_name_is_no_option_of_conda(tmp_path):
    script(tmp_path / "conda", f"touch {tmp_path}/called")
    (tmp_path / "job.yaml").write_text("software: {conda: --stack}")
    for source in ("--conda=--stack", tmp_path / "job.yaml"):
        result = hvdrun(source, "-np", 1, "true", env={"CONDA_EXE": tmp_path / "conda"}).check(2)
        assert "'--stack' for an option" in result.stderr
    assert not (tmp_path / "called").exists()
