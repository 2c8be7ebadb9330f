"""The releases whose stored files every later version must open."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from support import ROOT

VERSION_1 = "27e5d91"
V1 = Path(__file__).parent / "v1"


def has_commit(commit):
    found = subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, capture_output=True)
    return found.returncode == 0


def install(commit):
    """Builds that commit, once for all checkouts. Returns a folder with `bin/` and `horovod/`."""
    target = Path(os.environ["HVDRUN_BUILD_DIR"]).parents[2] / "releases" / commit
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as work:
            archive = Path(work, "source.tar")
            export = ["git", "archive", "--prefix=source/", "--output", archive, commit]
            subprocess.run(export, cwd=ROOT, check=True, timeout=60)
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
            subprocess.run([*pip, "--target", f"{work}/out", archive], check=True, timeout=3000)
            Path(work, "out").rename(target)
    return target
