"""Past each limit of docs/reference/command-line.md, hvdrun refuses with little memory and time."""

import pytest
from support import Launch

CAPS = ["prlimit", f"--as={768 << 20}", "--cpu=10"]
MANY_VALUES = "a: &a [x, x]\n" + "".join(
    f"{'a' * (n + 1)}: &{'a' * (n + 1)} [*{'a' * n}, *{'a' * n}]\n" for n in range(1, 60)
)
MANY_BYTES = f"a: &a {'x' * (1 << 20)}\nb: [{'*a, ' * 50_000}]"
MANY_GPUS = f"command: x\nhosts: [{{name: 'n[1-60000]', gpus: {list(range(1000))}}}]"
LARGE = "#" * (9 << 20)

# The arguments, the text of the file `f.yaml`, and what the refusal says.
CASES = {
    "ranks": ("-np 1048577 true", "", "1048576"),
    "ranks past 64 bits": (f"-np {10**30} true", "", "1048576"),
    "ranks on a host": ("-np 4097 true", "", "4096"),
    "ranks by slots": ("-H n[1-60000]:4096 true", "", "1048576"),
    "ranks on a node": ("--nproc-per-node 4097 true", "", "4096"),
    "nodes": ("--nnodes 65537 true", "", "65536"),
    "elastic ranks": ("-np 1 --max-np 1048577 -H a true", "", "1048576"),
    "hosts": ("-H n[1-65537] true", "", "65536"),
    "hosts by products": ("-H n[1-9999]r[1-9999]c[1-9999] true", "", "65536"),
    "hosts in a job file": (
        "f.yaml",
        "command: x\nhosts: n[1-9999999]",
        ":2:8: the list has more than 65536",
    ),
    "hosts by lines": (
        "--hostfile f.yaml true",
        "".join(f"n{n}\n" for n in range(900_000)),
        "65536",
    ),
    "hosts by ranges": ("--hostfile f.yaml true", "n[1-60000]r[1-2]\n" * 400_000, "65536"),
    "gpus": ("f.yaml", MANY_GPUS, ":2:9: over the limit of 1048576 GPUs"),
    "job file": ("f.yaml", LARGE, "limit of 8 MiB"),
    "host file": ("--hostfile f.yaml true", LARGE, "limit of 8 MiB"),
    "endless job file": ("-f /dev/zero", "", "limit of 8 MiB"),
    "endless host file": ("--hostfile /dev/zero true", "", "limit of 8 MiB"),
    "levels": ("f.yaml", "a: " + "[" * 40 + "]" * 40, "limit of 32"),
    "unclosed levels": ("f.yaml", "[" * (7 << 20), "limit of 32"),
    "values": ("f.yaml", f"a: [{'1,' * 4_000_000}]", "1000000"),
    "values by aliases": ("f.yaml", MANY_VALUES, "aliases expanded"),
    "bytes by aliases": ("f.yaml", MANY_BYTES, "aliases expanded"),
}


def capped(folder, *arguments):
    with Launch([*CAPS, "hvdrun", *arguments], cwd=folder) as launch:
        return launch.finish()


@pytest.mark.parametrize("case", CASES)
def test_the_refusal_names_the_limit(case, tmp_path):
    arguments, text, message = CASES[case]
    (tmp_path / "f.yaml").write_text(text)
    [line] = capped(tmp_path, "--dry-run", *arguments.split()).check(2).stderr.splitlines()
    assert message in line


def test_a_large_requirements_file_is_refused(tmp_path):
    (tmp_path / "large.txt").write_text(LARGE)
    result = capped(tmp_path, "--expect", "large.txt", "-np", 1, "true").check(2)
    assert "limit of 8 MiB" in result.stderr


def test_a_variable_beyond_the_kernels_limit_is_named(tmp_path):
    (tmp_path / "job.yaml").write_text(f"command: 'true'\nnp: 1\nenv: {{BIG: {'x' * 5_000_000}}}")
    assert "'BIG' has 5000004 bytes" in capped(tmp_path, "job.yaml").check(126).stderr


def test_a_line_without_an_end_is_broken(tmp_path):
    result = capped(tmp_path, "-np", 1, "sh", "-c", "head -c 64M /dev/zero | tr '\\0' x").check()
    lengths = [len(line) for line in result.out(0)]
    assert sum(lengths) == 64 << 20
    assert max(lengths) < 5 << 20
