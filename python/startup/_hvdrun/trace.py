"""Sends the agent this rank's part of a trace: samples of its stacks, and PyTorch's collectives.

The thread lives only as long as the trace. proto/debugging.h describes the records.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import sys
import threading
import time
from types import FrameType
from typing import Any

import _hvdrun
from _hvdrun import agent, recorders
from _hvdrun.stacks import frames_from

_SEND_PERIOD = 0.1
_MAX_FRAMES = 128
_MAX_FIELD = 100
_EXIT_TIMEOUT = 3
# PyTorch keeps 2,000 calls unless it is told otherwise, and takes long to give them all.
_CALLS_PER_READ = 1000
_OURS = os.path.dirname(__file__)


def start(c10d: Any) -> None:
    """The monitor's thread calls this, and hands down its mask of signals."""
    _hvdrun.start_new_thread(_Trace(c10d).run, ())


def _record(*fields: Any) -> str:
    return "\t".join(" ".join(str(each).split())[:_MAX_FIELD] for each in fields) + "\n"


class _Trace:
    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._monitor = _hvdrun.get_ident()
        self._running = _hvdrun.RLock()  # The thread holds it.
        self._pid = os.getpid()
        self._is_exiting = False

    def run(self) -> None:
        with self._running, contextlib.suppress(Exception):
            atexit.register(self._at_exit)
            connection, worker = agent.connect("-trace")
            with connection:
                connection.sendall(f"{worker}\n".encode(), socket.MSG_NOSIGNAL)
                self._serve(connection, float(connection.recv(64)))
        atexit.unregister(self._at_exit)

    def _serve(self, connection: socket.socket, period: float) -> None:
        def send() -> None:
            connection.sendall("".join(records).encode(errors="replace"), socket.MSG_NOSIGNAL)
            records.clear()

        stacks = _Stacks({self._monitor, _hvdrun.get_ident()})
        calls = _Calls(self._c10d)
        records, sent = calls.warnings(), 0.0
        while not self._is_exiting and not _is_shut_down(connection):
            records += stacks.sample()
            if time.monotonic() > sent + _SEND_PERIOD:
                sent = time.monotonic()
                records += calls.read(is_last=False)
                send()
            time.sleep(period)
        records += stacks.sample() + calls.read(is_last=True)
        send()
        connection.shutdown(socket.SHUT_RDWR)  # A data loader's process may have the socket too.

    def _at_exit(self) -> None:
        """Python aborts if a thread is inside PyTorch when the interpreter ends."""
        self._is_exiting = True
        if os.getpid() == self._pid:
            self._running.acquire(timeout=_EXIT_TIMEOUT)


def _is_shut_down(connection: socket.socket) -> bool:
    try:
        return not connection.recv(1, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return False


class _Stacks:
    def __init__(self, hidden: set[int]) -> None:
        self._hidden = hidden
        self._last: dict[str, list[tuple[Any, int]]] = {}  # By thread, outermost first.

    def sample(self) -> list[str]:
        now, frames = time.monotonic_ns(), sys._current_frames()
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks: dict[str, list[tuple[Any, int]]] = {thread: [] for thread in self._last}
        seen: set[str] = set()
        for ident, frame in frames.items():
            if ident in self._hidden:
                continue
            name = names.get(ident, "thread")
            name = f"{name} {ident}" if name in seen or ident not in names else name
            seen.add(name)
            stacks[name] = _stack_of(frame)
        records = [self._difference(now, thread, stack) for thread, stack in stacks.items()]
        self._last = {thread: stack for thread, stack in stacks.items() if stack}
        return records

    def _difference(self, now: int, thread: str, stack: list[tuple[Any, int]]) -> str:
        kept = 0
        for (code, line), (last_code, last_line) in zip(stack, self._last.get(thread, ())):
            if code is not last_code or line != last_line:
                break
            kept += 1
        new = (f"{c.co_name} ({os.path.basename(c.co_filename)}:{n})" for c, n in stack[kept:])
        return _record("s", now, thread, kept, *new)


def _stack_of(frame: FrameType) -> list[tuple[Any, int]]:
    frames = (each for each in frames_from(frame) if not each.f_code.co_filename.startswith(_OURS))
    return [(each.f_code, each.f_lineno) for each in frames][::-1][:_MAX_FRAMES]


class _Calls:
    """Follows PyTorch's flight recorders, which have the wall clock's times."""

    def __init__(self, c10d: Any) -> None:
        self._since = time.time_ns()
        self._recorders: list[recorders.Recorder] = []
        self._lacking: list[str] = []
        if c10d is not None:
            backends = str(c10d.get_backend()) if c10d.is_initialized() else "gloo"
            self._recorders, self._lacking = recorders.find(
                backends.replace("undefined", "gloo"), 0
            )
        self._counts = {each: self._count(each) for each in self._recorders}
        # By recorder: the last id that it has shown, and the ids that were unfinished then.
        self._last_ids = dict.fromkeys(self._recorders, -1)
        self._unfinished: dict[Any, set[int]] = {each: set() for each in self._recorders}

    def warnings(self) -> list[str]:
        return [f"w\tthere are no collectives, because PyTorch {why}\n" for why in self._lacking]

    def read(self, is_last: bool) -> list[str]:
        records = []
        for recorder in self._recorders:
            count = self._count(recorder)
            if is_last or abs(count - self._counts[recorder]) >= _CALLS_PER_READ:
                self._counts[recorder] = count
                records += self._read(recorder, is_last)
        return records

    @staticmethod
    def _count(recorder: recorders.Recorder) -> int:
        return sum(began for began, _ in recorder.counts().values())

    def _read(self, recorder: recorders.Recorder, is_last: bool) -> list[str]:
        entries, records = recorder.entries(), []
        last_id, earlier = self._last_ids[recorder], self._unfinished[recorder]
        if not entries:
            return []
        if entries[0]["record_id"] > last_id + 1 and entries[0]["time_created_ns"] > self._since:
            records.append(
                "w\tsome collectives are missing, because PyTorch's flight recorder is too small "
                "for them; raise TORCH_FR_BUFFER_SIZE\n"
            )
        self._last_ids[recorder] = entries[-1]["record_id"]
        self._unfinished[recorder] = {each["record_id"] for each in entries if not each["retired"]}
        now = time.time_ns()
        to_monotonic = time.monotonic_ns() - now
        for entry in entries:
            is_new = entry["record_id"] > last_id or entry["record_id"] in earlier
            begin = entry["time_created_ns"]
            end = entry.get("time_discovered_completed_ns") or (begin if entry["retired"] else now)
            if is_new and end >= self._since and (entry["retired"] or is_last):
                times = begin + to_monotonic, end + to_monotonic
                records.append(_record("c", *times, *_describe(entry)))
        return records


def _describe(entry: dict[str, Any]) -> list[str]:
    """Its name and its details."""
    group, description = entry["process_group"]
    shapes = zip(entry["input_dtypes"], entry["input_sizes"])
    fields = [
        entry["profiling_name"],
        f"group={group if description in ('', 'undefined') else description}",
        f"sequence={entry['p2p_seq_id' if entry['is_p2p'] else 'collective_seq_id']}",
        "inputs=" + " ".join(f"{dtype}{size}" for dtype, size in shapes),
    ]
    if entry.get("duration_ms"):
        fields.append(f"ms on the GPU={entry['duration_ms']}")
    return fields if entry["retired"] else [*fields, "unfinished=true"]
