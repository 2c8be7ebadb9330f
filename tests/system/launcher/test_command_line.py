import json
import os
import pty
import re
import select
import shutil
import subprocess
import sys

import pytest
import yaml
from support import Launch, hvdrun, require, wait_until

PRINT_VARIABLES = [sys.executable, "-Sc", "import json, os; print(json.dumps(dict(os.environ)))"]


def resolved(*arguments, **options):
    return yaml.safe_load(hvdrun("--dry-run", *arguments, **options).check().stdout)


def variables(*arguments, **options):
    return json.loads(hvdrun("-np", 1, *arguments, *PRINT_VARIABLES, **options).check().out(0)[0])


def output_of(*command):
    with Launch(command) as launch:
        return launch.finish().check().stdout


@pytest.mark.parametrize(
    "spelling", ["-np 4", "-np=4", "-n 4", "--num-proc 4", "--num-proc=4", "--num-p 4"]
)
def test_spellings_of_np(spelling):
    assert resolved(*spelling.split(), "true")["np"] == 4


def test_horovods_abbreviations_keep_their_meaning(tmp_path):
    (tmp_path / "hosts").write_text("a\n")
    (tmp_path / "c.yaml").write_text("params: {cache_capacity: 7}")
    line = "-hostf hosts --slots 3 --con c.yaml --f 2 --out logs -p22 -i key --start 9 --dry true"
    job = resolved(*line.split(), cwd=tmp_path)
    assert job["hosts"] == [{"name": "a", "slots": 3}]
    assert job["params"] == {"cache_capacity": 7, "fusion_threshold_mb": 2}
    assert job["output"] == {"directory": str(tmp_path / "logs")}
    connect = {"via": "ssh", "port": 22, "identity_file": str(tmp_path / "key"), "start_timeout": 9}
    assert job["connect"] == connect
    assert resolved("-Hh:2", "true")["hosts"] == [{"name": "h", "slots": 2}]
    interfaces = ["--network-interface", "a", "--network-interfaces=b,a,10.0.0.1"]
    assert resolved(*interfaces, "true")["network"] == {"interfaces": ["a", "b", "10.0.0.1/32"]}


def test_a_printed_job_names_the_same_files_from_any_directory(tmp_path):
    options = ["--host-discovery-script=./find.sh -a", "--remote-command=bin/reach {host}"]
    job = resolved(*options, "--workdir=run", "--timeline-filename=t.json", "true", cwd=tmp_path)
    assert job["elastic"]["discovery_script"] == f"{tmp_path}/./find.sh -a"
    assert job["connect"]["command"] == [f"{tmp_path}/bin/reach", "{host}"]
    assert job["timeline"] == {"filename": f"{tmp_path}/run/t.json"}


def test_the_command_starts_at_the_first_plain_word():
    assert resolved("-np", 1, "x", "-np", "--", "a.yaml")["command"] == ["x", "-np", "--", "a.yaml"]
    assert resolved("--", "a.yaml", "")["command"] == ["a.yaml", ""]
    assert resolved("-np", 1, "check")["command"] == ["check"]
    assert resolved("A=1", "B==2", "x", "C=3")["env"] == {"A": "1", "B": "=2"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-np 2", "no command"),
        ("-np4 x", "unknown option '-np4'; did you mean '-np'?"),
        ("--host a x", "ambiguous"),
        ("--verbos=1 x", "takes no value"),
        ("-np -H a x", "-np needs a value"),
        ("-np 0 x", "-np: expected a whole number from 1"),
        ("-np 99999999999 x", "to 1048576"),
        ("-H a:2 b:2 python x.py", "-H a:2,b:2"),
        ("-H a:2, b:2 python x.py", "-H a:2,b:2"),
        ("-H a --hostfile f x", "excludes"),
        ("--hostfile absent x", "cannot read absent"),
        ("--gloo --mpi x", "excludes"),
        ("--stall-check --no-stall-check x", "excludes"),
        ("--cycle-time-ms -1 x", "0 or more"),
        ("--autotune-gaussian-process-noise 2 x", "from 0 to 1"),
        ("--port-range 9-8 x", "range of ports"),
        ("--network-interfaces 10.0.0.0/33 x", "network such as"),
        ("-np 3 -H a:2 --no-oversubscribe x", "3 ranks do not fit in 2 slots"),
        ("--min-np 3 --max-np 2 x", "less than the 3 slots"),
        ("--torch-env --no-torch-env x", "excludes"),
        ("--min-np 1 --blacklist-cooldown-range 10 3601 x", "within 1 to 3600 s"),
        ("--host-discovery-script d.sh -H a x", "excludes"),
        ("--via agent -H me@a x", "as its own user"),
        ("--via srun x", "Slurm allocation"),
        ("--restarts -1 x", "expected a whole number from 0"),
    ],
)
def test_usage_errors(line, message):
    result = hvdrun("--dry-run", *line.split()) if line[0] == "-" else hvdrun(*line.split())
    assert message in result.check(2).stderr
    assert len(result.stderr.splitlines()) == 1 and result.stdout == ""


def test_flags_become_horovods_variables():
    flags = {
        "--fusion-threshold-mb 3000": ("FUSION_THRESHOLD", "3145728000"),
        "--cycle-time-ms 5": ("CYCLE_TIME", "5.0"),
        "--cache-capacity 0": ("CACHE_CAPACITY", "0"),
        "--hierarchical-allreduce": ("HIERARCHICAL_ALLREDUCE", "1"),
        "--no-hierarchical-allgather": ("HIERARCHICAL_ALLGATHER", "0"),
        "--torus-allreduce": ("TORUS_ALLREDUCE", "1"),
        "--autotune": ("AUTOTUNE", "1"),
        "--autotune-log-file a.csv": ("AUTOTUNE_LOG", "a.csv"),
        "--autotune-warmup-samples 1": ("AUTOTUNE_WARMUP_SAMPLES", "1"),
        "--autotune-steps-per-sample 2": ("AUTOTUNE_STEPS_PER_SAMPLE", "2"),
        "--autotune-bayes-opt-max-samples 3": ("AUTOTUNE_BAYES_OPT_MAX_SAMPLES", "3"),
        "--autotune-gaussian-process-noise .5": ("AUTOTUNE_GAUSSIAN_PROCESS_NOISE", "0.5"),
        "--timeline-filename t.json": ("TIMELINE", "t.json"),
        "--timeline-mark-cycles": ("TIMELINE_MARK_CYCLES", "1"),
        "--no-stall-check": ("STALL_CHECK_DISABLE", "1"),
        "--stall-check-warning-time-seconds 4": ("STALL_CHECK_TIME_SECONDS", "4"),
        "--stall-check-shutdown-time-seconds 5": ("STALL_SHUTDOWN_TIME_SECONDS", "5"),
        "--no-mpi-threads-disable": ("MPI_THREADS_DISABLE", "0"),
        "--num-nccl-streams 6": ("NUM_NCCL_STREAMS", "6"),
        "--thread-affinity 7": ("THREAD_AFFINITY", "7"),
        "--gloo-timeout-seconds 8": ("GLOO_TIMEOUT_SECONDS", "8"),
        "--log-level ERROR": ("LOG_LEVEL", "ERROR"),
        "--log-hide-timestamp": ("LOG_HIDE_TIME", "1"),
        "--gloo --disable-cache": ("CONTROLLER", "gloo"),
    }
    found = variables(*" ".join(flags).split(), "--tcp")
    assert {name: found["HOROVOD_" + name] for name, _ in flags.values()} == dict(flags.values())
    assert found["NCCL_IB_DISABLE"] == found["PYTHONUNBUFFERED"] == "1"
    found = variables("--no-autotune", "--autotune-warmup-samples=1", "--timeline-mark-cycles")
    assert not [name for name in found if name.startswith(("HOROVOD_AUTO", "HOROVOD_TIMELINE"))]


def test_flags_beat_the_config_file_which_beats_inherited_variables(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "controller: GLOO\nparams: {cache_capacity: 2, cycle_time_ms: 2, fusion_threshold_mb: ~}\n"
        "stall_check: {warning_time_seconds: 9}\nlogging: {hide_timestamp: true}\nlater: 1\n"
    )
    names = ["CACHE_CAPACITY", "CYCLE_TIME", "FUSION_THRESHOLD", "STALL_CHECK_DISABLE"]
    inherited = {"HOROVOD_" + name: "1" for name in names}
    found = variables("--cache-capacity", 3, "--config-file", config, env=inherited)
    assert [found["HOROVOD_" + name] for name in names] == ["3", "2.0", "1", "0"]


def test_mpi_command_lines_run_with_a_notice():
    line = ["--mpi", "--mpi-args=--bind-to none -x A='1 2' -genv B 3 -mca btl ^openib", "-xC=4"]
    result = hvdrun("-np", 1, *line, "--max-np=3", "sh", "-c", "echo $A $B $C").check()
    assert result.out(0) == ["1 2 3 4"]
    assert result.messages == [
        "hvdrun: --mpi: hvdrun starts the job itself, without mpirun",
        "hvdrun: ignored in --mpi-args: --bind-to none -mca btl '^openib'",
        "hvdrun: --max-np is ignored: only an elastic job would use it",
    ]


def test_versions_and_the_other_names_of_the_launcher():
    assert output_of("horovodrun", "-v") == "0.28.1\n" != output_of("hvdrun", "--version")
    module = [sys.executable, "-m", "horovod.runner.launch"]
    assert output_of(*module, "-np", 1, "echo", "a  b") == "[0]<stdout>:a  b\n"
    assert "Examples:" in output_of("horovodrun", "--help")


def test_help_fits_a_screen_and_names_only_what_exists():
    short, whole = output_of("hvdrun", "--help"), output_of("hvdrun", "--help-all")
    assert short.count("\n") < 24 and max(map(len, short.splitlines())) <= 80
    assert set(re.findall(r" --?[a-zA-Z-]+", short)) <= set(re.findall(r" --?[a-zA-Z-]+", whole))
    usages = whole.partition("Usage:")[2].partition("\n\n")[0]
    for command in re.findall(r"^  hvdrun ([a-z]+) ", usages, re.M):
        assert f" {command} " in short
        assert re.search(rf"Usage:\s+hvdrun {command} ", output_of("hvdrun", command, "--help"))


def test_check_build_with_and_without_python(tmp_path):
    report = output_of("horovodrun", "-cb")
    assert report.startswith("Horovod v0.28.1:\n") and "    [X] PyTorch\n" in report
    assert "    [X] JAX\n" in report
    alone = shutil.copy(shutil.which("hvdrun"), tmp_path)
    report = output_of("env", "PATH=/nowhere", alone, "--check-build")
    assert "    [ ] PyTorch\n" in report and "    [X] Gloo\n" in report and "no python3" in report


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--hostf", "--hostfile"),
        ("-np 2 -H a : 2 --dry", "--dry-run"),
        ("--num-proc = 2 --dry", "--dry-run"),
        ("-np 2 python --dry", ""),
        ("-np 2 horovodr", "horovodrun"),
        ("credential", "credentials"),
        ("agent --listen a --allow", "--allow-root"),
    ],
)
def test_bash_completion(words, expected):
    assert completed_by_bash(words) == expected


def completed_by_bash(words):
    script = """eval "$(hvdrun --completion bash)"; COMP_WORDS=(hvdrun $0)
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _hvdrun; printf %s "${COMPREPLY[0]}" """
    return output_of("bash", "-c", script, words)


@pytest.fixture
def ended_job():
    return hvdrun("-np", 1, "printenv", "HVDRUN_JOB_ID").check().out(0)[0]


def test_bash_completes_a_jobs_id(ended_job):
    assert completed_by_bash(f"rerun {ended_job[:6]}") == ended_job


def test_zsh_completion(tmp_path, ended_job):
    require(shutil.which("zsh"), "zsh")
    setup = 'autoload compinit; compinit -D -u; eval "$(hvdrun --completion zsh)"; PS1=ready%%'
    (tmp_path / ".zshrc").write_text(setup)
    ours, theirs = pty.openpty()
    screen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 4096))
        return text in screen

    streams = {"stdin": theirs, "stdout": theirs, "stderr": subprocess.STDOUT}
    with Launch(["setsid", "-c", "zsh", "-di"], env={"ZDOTDIR": tmp_path}, **streams):
        wait_until(lambda: shows(b"ready%"), lambda: f"a prompt in {screen}")
        os.write(ours, b"hvdrun -np 2 --no-overs\t")
        wait_until(lambda: shows(b"ubscribe"), lambda: f"the completion in {screen}")
        os.write(ours, b"\x15hvdrun agent --slots 2 --drain\t")
        wait_until(lambda: shows(b"timeout"), lambda: f"the completion in {screen}")
        os.write(ours, f"\x15hvdrun logs {ended_job[:5]}\t".encode())
        wait_until(lambda: shows(ended_job[5:].encode()), lambda: f"the id in {screen}")
    os.close(ours)
    os.close(theirs)
