"""Tells the agent what a rank does, and what it waits for in torch.distributed.

One thread, which starts in init_process_group, samples the rank's stack and writes the state of
proto/python_state.h once a second. So the agent also has the last state of a rank that is stopped
or holds the GIL, and can tell that it is old.

Horovod's runtime keeps its own counts. There the thread starts in hvd.init(), and sleeps until it
is asked for stacks or samples.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import json
import os
import signal
import sys
import threading
import time
from typing import Any

import _hvdrun
from _hvdrun import gloo_exit, progress, stacks, timeouts
from _hvdrun.calls import NCCL, CallWatcher
from _hvdrun.profile import SAMPLES_PER_SECOND, SECONDS, Profile
from _hvdrun.torch_frames import is_in_ddp

_PERIOD = 1.0
# For `hvdrun status`, the thread looks this often and for this long at whether the rank waits.
_MEASURING_PERIOD, _MEASURING_TIME = 0.01, 2.0
# The intervals between samples vary, so that they do not keep time with the script's steps.
_INTERVALS = [(0.5 + n * 0.618034 % 1) / SAMPLES_PER_SECOND for n in range(89)]
# A sample that is later than this has waited for the GIL, or the process was stopped.
_MAX_INTERVAL = 0.25
_REQUESTS = {_hvdrun.SEND_STACKS, _hvdrun.MEASURE, _hvdrun.TRACE}
_RESTART_TIMEOUT = 10


def patch(module: Any) -> None:
    if module.__name__.startswith("horovod."):
        _patch_horovod(module)
    else:
        _patch_torch(module)


def _patch_horovod(basics: Any) -> None:
    plain_join = basics._join_job

    def join_job(communicator: Any) -> None:
        plain_join(communicator)
        if _hvdrun.is_rank():
            _monitor.start()

    basics._join_job = join_job


def _patch_torch(c10d: Any) -> None:
    plain_init = c10d.init_process_group

    @functools.wraps(plain_init)
    def init_process_group(*arguments: Any, **keywords: Any) -> Any:
        if not _hvdrun.is_rank():
            return plain_init(*arguments, **keywords)
        _monitor.begin_init(c10d)
        try:
            return plain_init(*arguments, **keywords)
        finally:
            _monitor.end_init()

    c10d.init_process_group = init_process_group


class _Monitor:
    def __init__(self, variables: dict[str, str]) -> None:
        self._c10d: Any = None
        self._variables = variables
        # Whoever reads the recorders or writes the state holds this.
        self._lock = _hvdrun.RLock()
        self._state: dict[str, Any] = {"answers": 0, "inits": 0}
        self._began = 0.0
        self._watcher: CallWatcher | None = None
        self._waited_in: str | None = None  # At the last sample.
        self._is_exiting = False
        self._ident = self._trainer = 0
        self._profile = Profile()

    def start(self) -> None:
        """The calling thread is the one that trains."""
        with self._lock, contextlib.suppress(Exception):
            self._trainer = _hvdrun.get_ident()
            if "pid" not in self._state:
                self._state["pid"] = os.getpid()
                self._start_thread()
                progress.connect()

    def begin_init(self, c10d: Any) -> None:
        with self._lock, contextlib.suppress(Exception):
            if self._c10d is None and self._state.get("monitor"):
                signal.pthread_kill(self._ident, _hvdrun.MEASURE)  # It may sleep, as for Horovod.
            self._c10d = c10d
            self.start()
            self._state.update(thread=threading.get_native_id(), size=0)
            self._watcher, self._began = None, time.time()
            self._enter("in_init")

    def end_init(self) -> None:
        with self._lock, contextlib.suppress(Exception):
            if not self._c10d.is_initialized():
                return self._enter("before_init")
            self._state.update(rank=self._c10d.get_rank(), size=self._c10d.get_world_size())
            self._state["needs_restarts"] = self._needs_restarts()
            self._state["inits"] += 1
            self._enter("running")
            if self._state["inits"] == 1 and not _hvdrun.uses_horovod():
                progress.count_optimizer_steps()
            with self._noting_errors():
                self._watcher = CallWatcher(self._c10d, self._began)
        if self._state.get("needs_restarts"):
            time.sleep(_RESTART_TIMEOUT)  # The launcher is about to start this script again.

    def _needs_restarts(self) -> bool:
        """Whether this is a plain script in a job that was taken for an elastic one of Horovod."""
        is_undecided = "HOROVOD_ELASTIC" in self._variables and "RANK" in self._variables
        return is_undecided and not _hvdrun.uses_horovod()

    @contextlib.contextmanager
    def _noting_errors(self) -> Any:
        try:
            yield
        except Exception as error:
            self._state["fallback"] = f"PyTorch's calls cannot be followed ({error!r})"

    def _enter(self, phase: str) -> None:
        self._state.update(phase=phase, since=time.monotonic(), pending=[])
        self._publish()

    def _start_thread(self) -> None:
        """The script does not see it among its threads, and it takes none of its signals."""
        atexit.register(self._at_exit)
        # Handlers run in reverse order, so one that is registered as the script ends runs first.
        with contextlib.suppress(AttributeError, RuntimeError):  # It is there from Python 3.9.
            threading._register_atexit(atexit.register, self._note_exit)  # type: ignore[attr-defined]
        ours = {_hvdrun.DUMP_ALL_THREADS}
        before = signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - ours)
        try:
            _hvdrun.start_new_thread(self._serve, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _note_exit(self) -> None:
        if _hvdrun.is_rank():
            with self._lock, contextlib.suppress(Exception):
                self._state["exiting_since"] = time.monotonic()
                self._publish()

    def _at_exit(self) -> None:
        """Python aborts if a thread is inside PyTorch when the interpreter ends."""
        if not _hvdrun.is_rank():
            return
        with self._lock, contextlib.suppress(Exception):
            self._is_exiting = True
            self._state["monitor"] = 0
            self._state.setdefault("exiting_since", time.monotonic())
            if self._c10d is None:
                return self._publish()
            self._record_error()
            self._enter("shut_down")
            gloo_exit.await_idle_threads()

    def _serve(self) -> None:
        self._ident = _hvdrun.get_ident()
        self._state["monitor"] = threading.get_native_id()
        looked = sampled = 0.0
        measured = -SECONDS
        request = None
        for interval in itertools.cycle(_INTERVALS):
            with self._lock, contextlib.suppress(Exception):
                if self._is_exiting:
                    return
                now = time.monotonic()
                since, sampled = now - sampled, now
                self._sample(since)
                if request == _hvdrun.MEASURE:
                    measured = now
                is_due = now >= looked + _PERIOD
                if is_due:
                    looked = now
                    self._look()
                if request is not None:
                    self._answer(request)
                if is_due or request is not None:
                    self._publish()
            received: signal.struct_siginfo | None
            if self._c10d is None and sampled > measured + SECONDS:
                self._profile = Profile()
                received = signal.sigwaitinfo(_REQUESTS)
            else:
                is_measuring = self._c10d is not None and sampled < measured + _MEASURING_TIME
                received = signal.sigtimedwait(
                    _REQUESTS, _MEASURING_PERIOD if is_measuring else interval
                )
            request = received.si_signo if received else None

    def _look(self) -> None:
        if self._c10d is None:
            return
        self._record_error()
        if self._watcher is None or self._state["phase"] != "running":
            return
        self._state["pending"] = []
        with self._noting_errors():
            self._state["pending"] = self._watcher.pending()
            self._state["blocked"] = self._watcher.is_blocked
            self._state["nccl"] = self._watcher.uses_nccl
            self._state["operations"] = self._watcher.operations(fresh=False)
        self._state["looked"] = time.monotonic()
        if not self._c10d.is_initialized() and not self._state["pending"]:
            self._state["phase"] = "shut_down"

    def _sample(self, interval: float) -> None:
        frame = sys._current_frames().get(self._trainer)
        name = self._watcher.waits_now(frame) if self._watcher else None
        # Some calls keep the GIL while they wait for a GPU that is behind, as DDP's statistics do.
        if self._waited_in == NCCL and (name == NCCL or is_in_ddp(frame)):
            progress.add_blocked(max(0.0, interval - _MAX_INTERVAL))
        self._waited_in = name
        if name is not None:
            progress.add_blocked(min(interval, _MAX_INTERVAL))
            self._state["last_wait"] = name
        waits = name is not None or (frame and "/horovod/common/" in frame.f_code.co_filename)
        self._profile.add(None if waits else frame)

    def _answer(self, request: int) -> None:
        self._state["answers"] += 1
        if request == _hvdrun.TRACE:
            from _hvdrun import trace

            return trace.start(self._c10d)
        if request == _hvdrun.SEND_STACKS:
            self._write("HVDRUN_STACK", stacks.other_threads())
            self._state["profile"] = self._profile.lines()
        if self._watcher is None:
            return
        self._state["operations"] = self._watcher.operations()
        self._state["recent"] = self._watcher.recent() if request == _hvdrun.SEND_STACKS else []
        if self._watcher.lacking:
            version = sys.modules["torch"].__version__
            self._state["fallback"] = f"PyTorch {version} {self._watcher.lacking[0]}"

    def _record_error(self) -> None:
        """Writes an uncaught exception as `@record` would, unless that has."""
        error = getattr(sys, "last_value", None)
        if error is None or "raised" in self._state:
            return
        self._state["raised"] = f"{type(error).__name__}: {error}"[:2000]
        if os.path.getsize(self._variables["HVDRUN_ERROR_FILE"]) == 0:
            self._write("HVDRUN_ERROR_FILE", {"message": {"message": self._state["raised"]}})

    def _publish(self) -> None:
        self._state["timeout"] = timeouts.limit(self._state.get("pending", []))
        self._write("HVDRUN_PYTHON_STATE", {**self._state, "clock": time.monotonic()})

    def _write(self, variable: str, value: Any) -> None:
        """The file is opened each time, because a script may close descriptors that it inherits."""
        text = json.dumps(value, ensure_ascii=False).encode(errors="replace")
        # One write replaces the text, with blanks over the rest, so no reader finds the file empty.
        with open(self._variables[variable], "r+b", buffering=0) as file:
            file.write(text.ljust(os.fstat(file.fileno()).st_size))


_monitor = _Monitor(_hvdrun.variables)
