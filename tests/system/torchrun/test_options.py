"""torchrun's command lines on one node."""

import json
import os
import re
import shutil
import sys

import pytest
from support import Launch, hvdrun

SHOW = "import json, os, sys; sys.stdout.write(json.dumps([sys.argv, dict(os.environ)]) + '\\n')"
BOTH = ["--no-python", "sh", "-c", "echo out$LOCAL_RANK; echo err$LOCAL_RANK >&2"]


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    (tmp_path / "show.py").write_text(SHOW)
    monkeypatch.chdir(tmp_path)


def run(*command, **options):
    with Launch(command, **options) as launch:
        return launch.finish()


def workers(result):
    seen = [json.loads(line) for line in result.check().stdout.splitlines()]
    return sorted(seen, key=lambda each: each[1]["RANK"])


def test_workers_get_the_arguments_and_variables_that_torchrun_gives():
    line = ["--nproc_per_node=2", "--max_restarts", 3, "--role=trainer", "--rdzv_id", "a b"]
    line += [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=localhost:0",
        "show.py",
        "--lr",
        "-m",
        "x.yaml",
    ]
    theirs = workers(run(sys.executable, "-m", "torch.distributed.run", *line))
    ours = workers(hvdrun(*line))
    own_values = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "OMP_NUM_THREADS"}
    own_values.add("TORCHELASTIC_USE_AGENT_STORE")
    for (arguments, variables), (expected_arguments, expected) in zip(ours, theirs):
        # torchrun also passes on what it has set for itself.
        names = {
            name
            for name in expected
            if name not in os.environ and not re.search("SIGNALS|INDUCTOR", name)
        }
        assert arguments == expected_arguments and len(names) > 14 and names <= set(variables)
        assert all(variables[name] == expected[name] for name in names - own_values)


def test_pet_variables_stand_in_for_flags_where_a_line_names_no_ranks():
    pet = {"PET_NPROC_PER_NODE": 2, "PET_ROLE": "r", "PET_MASTER_PORT": 12345, "PET_NNODES": 1}
    seen = workers(hvdrun("--role=mine", "show.py", env={**pet, "MASTER_PORT": 1, "PET_TEE": ""}))
    assert [(each["ROLE_NAME"], each["MASTER_PORT"]) for _, each in seen] == [("mine", "12345")] * 2
    size = ["printenv", "HOROVOD_SIZE"]
    assert hvdrun("-np", 1, *size, env=pet).check().out(0) == ["1"]
    assert run("horovodrun", *size, env=pet).check().out(0) == ["1"]
    assert (
        "PET_NNODES: expected N or MIN:MAX"
        in hvdrun("x", env={"PET_NNODES": "2:1"}).check(2).stderr
    )


@pytest.mark.parametrize(
    ("line", "is_used"),
    [
        ("--master-addr=given --master-port=12345", True),
        ("--rdzv-endpoint=given:12345", True),
        ("--master-addr=given --master-port=12345 --standalone", False),
        ("--master-addr=given --rdzv-backend=c10d --rdzv-endpoint=given:12345", False),
    ],
)
def test_on_one_node_only_the_static_back_end_places_the_store(line, is_used):
    [(_, seen)] = workers(hvdrun(*line.split(), "show.py"))
    assert (seen["MASTER_ADDR"] == "given") == (seen["MASTER_PORT"] == "12345") == is_used


def test_ranks_can_be_counted_by_processors():
    for word in ("cpu", "auto"):
        seen = workers(
            hvdrun("--nproc-per-node", word, "show.py", env={"CUDA_VISIBLE_DEVICES": ""})
        )
        assert len(seen) == len(os.sched_getaffinity(0))


def test_a_script_runs_with_the_python_beside_hvdrun_unless_it_is_a_command(tmp_path):
    which = tmp_path / "which.py"
    which.write_text("#!/bin/echo\nimport sys; print(sys.prefix, __spec__ and __spec__.name)")
    program, bare = shutil.which("hvdrun"), {"PATH": os.defpath}
    assert run(program, "which.py", env=bare).check().out(0) == [f"{sys.prefix} None"]
    assert run(program, "-m", "which", env=bare).check().out(0) == [f"{sys.prefix} which"]
    which.chmod(0o755)
    assert run("horovodrun", "-np", 1, "./which.py").check().out(0) == ["./which.py"]
    assert hvdrun("--standalone", "./which.py").check().stdout == f"{sys.prefix} None\n"
    assert hvdrun("--standalone", "--no_python", "./which.py").check().stdout == "./which.py\n"
    assert (
        hvdrun("--standalone", "x", env={"PYTHON_EXEC": "echo", "PET_MODULE": 1}).stdout == "-m x\n"
    )
    assert "cannot read the script 'gone.py'" in hvdrun("gone.py").check(127).stderr


def test_streams_go_to_files_and_to_the_screen_as_under_torchrun(tmp_path):
    flags = [
        "--nproc-per-node=3",
        "--log-dir=logs",
        "-r",
        "0:3,2:3",
        "-t",
        "1:1,2:2",
        "--rdzv-id=../r",
    ]
    result = hvdrun(*flags, *BOTH).check()
    assert result.stdout == "[default1]:out1\n"
    assert sorted(result.stderr.splitlines()) == ["[default2]:err2", "err1"]
    [attempt] = tmp_path.glob("logs/.._r_*/attempt_0")
    files = {str(path.relative_to(attempt)): path.read_text() for path in attempt.glob("*/*")}
    names = ["0/stdout", "0/stderr", "1/stdout", "2/stdout", "2/stderr"]
    assert files == {f"{name}.log": f"{name[-3:]}{name[0]}\n" for name in names}
    assert hvdrun("logs").check().stdout.count("<std") == 6

    flags = ["--nproc-per-node=2", "--local_ranks_filter=1", "--tee=1", "--log-dir=/dev/null"]
    result = hvdrun(*flags, "--log-line-prefix-template=$role_name ${rank} $x:", *BOTH).check()
    assert (result.stdout, result.stderr) == ("default 1 $x:out1\n", "err1\n")


def test_each_attempt_has_its_count_and_its_log_files(tmp_path):
    command = ["--no-python", "sh", "-c", "echo $TORCHELASTIC_RESTART_COUNT; exit 3"]
    hvdrun("--standalone", "--max-restarts=1", "-r", 1, *command, env={"TMPDIR": tmp_path}).check(3)
    [folder] = tmp_path.glob("torchelastic_*")
    assert folder.stat().st_mode & 0o777 == 0o700
    assert [path.read_text() for path in sorted(folder.glob("*/0/stdout.log"))] == ["0\n", "1\n"]


def test_a_virtual_local_rank_is_a_gpu_of_its_own():
    line = ["--nproc-per-node=2", "--virtual-local-rank", "show.py"]
    seen = [each for _, each in workers(hvdrun(*line, env={"CUDA_VISIBLE_DEVICES": "4,6"}))]
    assert [each["CUDA_VISIBLE_DEVICES"] + each["LOCAL_RANK"] for each in seen] == ["40", "60"]


def test_what_has_no_meaning_is_named():
    result = hvdrun("--monitor_interval=5", "--rdzv-conf", "read_timeout=9", "true").check()
    assert result.messages == [
        "hvdrun: ignored --monitor-interval 5",
        "hvdrun: ignored in --rdzv-conf: read_timeout=9",
    ]


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("--no-p", "prefix: false"),
        ("--resta 2", "restarts: 2"),
        ("--max-n 3 --min-np 2", "max_np: 3"),
        ("--nproc 2", "nproc_per_node: "),
    ],
)
def test_an_abbreviation_keeps_its_meaning(line, key):
    assert key in hvdrun("--dry-run", *line.split(), "true").check().stdout


def test_a_dry_run_prints_a_job_file_that_does_the_same(tmp_path):
    text = hvdrun("--dry-run", "--nproc-per-node=2", "--role=r", "-m", "show").check().stdout
    (tmp_path / "job.yaml").write_text(text)
    assert [each["ROLE_NAME"] for _, each in workers(hvdrun("job.yaml"))] == ["r", "r"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--nnodes 2 --node-rank 2", "--node-rank 2 is not below --nnodes 2"),
        ("--nnodes 2 --standalone", "--standalone excludes --nnodes 2"),
        ("--nnodes 2 -H a,b", "--nnodes is for one hvdrun on each node"),
        ("-np 3 --nproc-per-node 2", "-np 3 contradicts --nproc-per-node 2"),
        ("--nproc-per-node gpu", "this node has no GPU"),
        ("--nproc-per-node many", "expected gpu, cpu, auto or a number"),
        ("--rdzv-backend etcd", "hvdrun needs no server"),
        ("--rdzv-endpoint a:b", "--rdzv-endpoint: expected a whole number"),
        ("--tee 4", "--tee: expected a whole number from 0 to 3"),
        ("-m --no-python", "--module excludes --no-python"),
    ],
)
def test_a_mistake_is_named(line, cause):
    assert cause in hvdrun(*line.split(), "true", env={"CUDA_VISIBLE_DEVICES": ""}).check(2).stderr
