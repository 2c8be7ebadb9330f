"""The examples and the command lines of a release's docs still work."""

import re
import shlex
import subprocess
import sys

import pytest
import releases
from support import Launch, hvdrun, require

LINE = re.compile(r"^(?:\$ )?((?:hvdrun|horovodrun) (?:-.*\s|check |bench ).*)", re.M)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    require(releases.has_commit(releases.VERSION_1), "a checkout with its history")
    folder = tmp_path_factory.mktemp("release")
    export = ["git", "archive", releases.VERSION_1, "README.md", "docs", "examples"]
    archive = subprocess.run(export, cwd=releases.ROOT, capture_output=True, check=True, timeout=60)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True, timeout=60)
    return folder


def test_the_command_lines_that_start_jobs_are_taken(release):
    text = "".join(path.read_text() for path in [release / "README.md", *release.glob("docs/*.md")])
    blocks = "\n".join(re.findall(r"^```\w*\n(.*?)^```", text, re.M | re.S)).replace("\\\n", "")
    lines = [
        shlex.split(line, comments=True) for line in LINE.findall(blocks.replace("\n", "\n\n"))
    ]
    lines = [words for words in lines if not {"[OPTIONS]", "--check-build"} & set(words)]
    assert len(lines) > 12
    for program, *words in lines:
        # These two subcommands take a job's options, and would contact its hosts.
        words = words[1:] if words[0] in ("check", "bench") else words
        with Launch([program, "--dry-run", *words, "true"], cwd=release) as job:
            job.finish().check()


@pytest.mark.slow
@pytest.mark.parametrize(
    "example",
    ["pytorch/train", "pytorch/train_elastic", "keras/train", "tensorflow/train", "jax/train"],
)
def test_an_example_trains(release, example, tmp_path):
    flags = ["--min-np=1"] if "elastic" in example else []
    script = release / f"examples/{example}.py"
    result = hvdrun("-np=2", *flags, sys.executable, script, cwd=tmp_path, timeout=600).check()
    assert re.search("loss|accuracy", result.stdout)
