"""Runs clang-format, clang-tidy, ruff and mypy. `--fix` applies the formatters first."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ["HVDRUN_BUILD_DIR"])
STATE = BUILD.parent
# clang-tidy takes minutes, so a clean result is remembered by the content that it depended on.
CLEAN = STATE.parent.parent / "clang-tidy"
INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


def files(*patterns: str) -> list[str]:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns]
    names = subprocess.check_output(command, text=True).splitlines()
    return [name for name in names if Path(name).exists()]


def passes(*command: str) -> bool:
    return subprocess.run(command).returncode == 0


def fingerprint(source: Path, command: str, salt: bytes) -> str:
    """Hashes the compile command, the source and the project headers that it reaches."""
    digest = hashlib.sha256(salt + command.replace(str(STATE), "").encode())
    folders = [Path(word[2:]) for word in shlex.split(command) if word.startswith("-I")]
    queue = [source]
    for path in queue:
        text = path.read_bytes()
        digest.update(text)
        for name in INCLUDE.findall(text):
            places = (folder / name.decode() for folder in [path.parent, *folders])
            header = next((place for place in places if place.exists()), None)
            if header is not None and header not in queue:
                queue.append(header)
    return digest.hexdigest()


def clang_tidy(paths: list[str]) -> bool:
    salt = subprocess.check_output(["clang-tidy", "--version"])
    salt += b"".join(Path(name).read_bytes() for name in files("*.clang-tidy"))
    database = json.loads((BUILD / "compile_commands.json").read_text())
    entries = {Path(entry["file"]).resolve(): entry for entry in database}
    CLEAN.mkdir(exist_ok=True)

    def check(name: str) -> bool:
        entry = entries.get(ROOT / name)
        if entry is None:
            print(f"{name}: no CMake target builds it, so clang-tidy cannot check it")
            return False
        stamp = CLEAN / fingerprint(Path(entry["file"]), entry["command"], salt)
        if stamp.exists():
            return True
        command = ["clang-tidy", "--quiet", "-p", str(BUILD), entry["file"]]
        # The flags are GCC's, which also reports deprecations; Clang finds them inside libstdc++.
        for warning in ("unknown-warning-option", "deprecated-declarations"):
            command.append(f"--extra-arg=-Wno-{warning}")
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode == 0:
            stamp.touch()
        else:
            print(result.stdout or result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(check, paths)))


def mypy(paths: list[str]) -> bool:
    """Each folder of examples has a train.py, and one run can hold only one module of a name."""
    runs: list[list[str]] = []
    for name in paths:
        if not name.startswith("examples/"):
            continue
        if not runs or Path(runs[-1][0]).parent != Path(name).parent:
            runs.append([])
        runs[-1].append(name)
    runs.insert(0, [name for name in paths if not name.startswith("examples/")])
    command = [sys.executable, "-m", "mypy", "--cache-dir", str(STATE / "mypy")]
    return all([passes(*command, *run) for run in runs if run])  # noqa: C419


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true")
    parser.add_argument("prefixes", nargs="*", help="check only paths that start with these")
    options = parser.parse_args()
    os.chdir(ROOT)
    os.environ["RUFF_CACHE_DIR"] = str(STATE / "ruff")

    prefixes = tuple(options.prefixes or [""])
    native = [name for name in files("*.c", "*.cpp", "*.h") if name.startswith(prefixes)]
    python = [name for name in files("*.py") if name.startswith(prefixes)]
    typed = [name for name in python if not name.startswith("tests/")]
    results = {}
    if native:
        mode = ["-i"] if options.fix else ["--dry-run", "--Werror"]
        results["clang-format"] = passes("clang-format", *mode, *native)
        results["clang-tidy"] = clang_tidy([name for name in native if not name.endswith(".h")])
    if python:
        mode = [] if options.fix else ["--check"]
        results["ruff"] = passes("ruff", "check", "-q", *(["--fix"] * options.fix), *python)
        results["ruff format"] = passes("ruff", "format", "-q", *mode, *python)
    if typed:
        results["mypy"] = mypy(typed)
    for tool, passed in results.items():
        print(f"{tool}: {'clean' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
