"""Follows the manual's pages from top to bottom, as a reader would.

A page runs on four test hosts, in a folder that has the examples and a small `train.py`. A block
with a `title` is saved under that name, and each `sh` block is run. A `text` block straight after
it must be found in its output, but for numbers, ids, folders and lines of `...`.

A comment `<!-- test: NOTE -->` on the line before a block changes how it runs:

    skip; REASON       It is not run.
    status N           It must fail with that status.
    wait COMMAND       It runs once that command succeeds.
    endless            train.py runs until it is stopped.
    with FLAG          hvdrun also gets that flag.
    on HOST...         It runs on all those hosts at once.
    daemon on HOST...  The same, but in the background, and as a user other than root.
"""

import contextlib
import re
import shutil
import sys

import pytest
from support import ROOT, wait_until
from support.hosts import HEAD
from support.pages import blocks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

#: The tests of those systems run these pages' scripts.
ON_A_CLUSTER = {"slurm.md", "schedulers.md", "kubernetes.md", "ray.md", "spark.md"}
PAGES = [
    ROOT / "README.md",
    ROOT / "docs/tutorial.md",
    *sorted(ROOT.glob("docs/guides/*.md")),
    *(ROOT / f"docs/explanation/{name}.md" for name in ("control-plane", "runtime", "security")),
    *(ROOT / f"docs/reference/{name}.md" for name in ("command-line", "compatibility")),
]
VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "OMPI_MCA_rmaps_base_oversubscribe": 1,
    # torchrun is installed beside another Python, which lacks this checkout.
    "PYTHON_EXEC": sys.executable,
}
TRAIN = """
import os, time
import numpy as np
import horovod.numpy as hvd

hvd.init()
assert hvd.size() > 1, "the ranks have not met"
while True:
    print("loss", hvd.allreduce(np.ones(1), name="loss")[0])
    if "ENDLESS" not in os.environ:
        break
    time.sleep(0.1)
"""


def gist(text):
    """The lines, without what differs between two runs."""
    text = re.sub(r"/[\w./-]*/", "", text)
    text = re.sub(r"\b[0-9a-f]{8}\b|\d+(\.\d+)?", "0", text)
    return [" ".join(line.split()) for line in text.splitlines() if line != "..."]


def run(block, hosts, folder):
    word, _, rest = block.note.partition(" ")
    assert word in ("", "status", "wait", "endless", "with", "on", "daemon"), block.note
    text = block.text.replace(" python ", f" {rest} python ") if word == "with" else block.text
    command = ["bash", "-e", "-o", "pipefail", "-c", text]
    env = {**VARIABLES, "HVDRUN_STATE_DIR": folder / "state"}
    options = {"cwd": folder, "env": {**env, "ENDLESS": 1 if word == "endless" else None}}
    if word == "daemon":
        user = ["unshare", "--map-user=1000", "--map-group=1000", "env", f"--chdir={folder}"]
        for host in rest.split()[1:]:
            hosts.start_daemon([*user, *command], host)
        return
    if word == "wait":
        wait_until(lambda: hosts.run(["bash", "-c", rest], **options).status == 0, rest, 120, 0.5)
    with contextlib.ExitStack() as stack:
        places = rest.split() if word == "on" else [HEAD]
        launches = [stack.enter_context(hosts.start(command, host, **options)) for host in places]
        results = [
            each.finish(600).check(int(rest) if word == "status" else 0) for each in launches
        ]
    printed = gist(results[0].stdout + results[0].stderr)
    assert not [line for line in gist(block.output) if line not in printed], results[0]


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if page.name not in ON_A_CLUSTER
        and any(each.language == "sh" and not each.note.startswith("skip") for each in blocks(page))
    ],
    ids=lambda page: page.stem,
)
def test_the_commands_run(page, make_hosts, tmp_path):
    hosts = make_hosts(4)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "train.py").write_text(TRAIN)
    for block in blocks(page):
        if block.file:
            (tmp_path / block.file).write_text(block.text)
        elif block.language == "sh" and not block.note.startswith("skip; "):
            run(block, hosts, tmp_path)
