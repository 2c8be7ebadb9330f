"""Runs the installed `hvdrun` under a deadline.

result = hvdrun("-np", 2, sys.executable, script, env={"A": "1"}).check()
assert result.out(1) == ["what rank 1 printed"]

with start_hvdrun("-np", 2, "sh", "-c", "echo ready; sleep 600") as job:
    job.wait_for("ready", count=2)
    job.process.send_signal(signal.SIGTERM)
    assert job.finish().status == 143
"""

import os
import re
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


def wait_until(condition, what, timeout=60, period=0.01):
    """Returns the first true value of `condition()`. `what` may be a function that gives text."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(period)
    return value


def is_running(pid):
    """False for a zombie too."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def _lines_after(prefix, text):
    lines = text.replace("\r", "\n").split("\n")
    return [line[len(prefix) :] for line in lines if line.startswith(prefix)]


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str

    def out(self, rank):
        """The lines of that rank's standard output, without their prefixes and ends."""
        return _lines_after(f"[{rank}]<stdout>:", self.stdout)

    def err(self, rank):
        """The same for its standard error."""
        return _lines_after(f"[{rank}]<stderr>:", self.stderr)

    @property
    def messages(self):
        """The launcher's own lines, less those that it adds when a busy machine is slow."""
        other = re.compile(r"\[\d+\]<|hvdrun: (waiting for |goodput: |  \d{4}-.* cost about )")
        return [line for line in self.stderr.splitlines() if not other.match(line)]

    def check(self, status=0):
        """Returns self, or fails with all the output if the status is another."""
        if self.status != status:
            raise AssertionError(f"expected status {status}, but got {self}")
        return self

    def __str__(self):
        return f"status {self.status}\n{self.stdout[-20000:]}{self.stderr[-20000:]}"


class Launch:
    """A running command. Leaving its `with` block kills it, and so its workers.

    `env` is added to this process's variables; a value of None removes one.
    Other keywords go to `subprocess.Popen`.
    """

    def __init__(self, command, env=None, **options):
        variables = {**os.environ, **(env or {})}
        self._files = [tempfile.TemporaryFile(), tempfile.TemporaryFile()]  # noqa: SIM115
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._files[0], "stderr": self._files[1]}
        self.process = subprocess.Popen(
            [word if isinstance(word, bytes) else str(word) for word in command],
            env={name: str(value) for name, value in variables.items() if value is not None},
            **{**streams, **options},
        )

    def so_far(self):
        """The output until now, as a Result whose status is None while the command runs."""
        status = self.process.poll()
        texts = [os.pread(f.fileno(), os.fstat(f.fileno()).st_size, 0) for f in self._files]
        return Result(status, *(text.decode(errors="surrogateescape") for text in texts))

    def wait_for(self, text, count=1, timeout=60):
        """Waits until the two streams hold `text` that often, and returns `so_far()`."""

        def seen():
            result = self.so_far()
            if (result.stdout + result.stderr).count(text) >= count:
                return result
            if result.status is not None:
                raise AssertionError(f"ended without {count} of {text!r}: {result}")
            return None

        return wait_until(seen, lambda: f"{count} of {text!r}: {self.so_far()}", timeout)

    def finish(self, timeout=120):
        """Waits for the end, and returns the Result."""
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"still running after {timeout} s: {self.so_far()}") from None
        return self.so_far()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for file in self._files:
            file.close()


def start_hvdrun(*arguments, **options):
    """Starts the `hvdrun` on PATH, and returns its Launch."""
    return Launch(["hvdrun", *arguments], **options)


def without_py_spy(folder, *arguments, **options):
    """Starts a copy of hvdrun that finds no py-spy, and so is as if it could trace no process."""
    return Launch(
        [shutil.copy(shutil.which("hvdrun"), folder), *arguments],
        env={"PATH": os.defpath},
        **options,
    )


def hvdrun(*arguments, timeout=120, **options):
    """Runs it to its end, and returns its Result. The options are those of Launch."""
    with start_hvdrun(*arguments, **options) as launch:
        return launch.finish(timeout)
