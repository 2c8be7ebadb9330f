"""Finds what a rank waits in, from PyTorch's flight recorders and from the rank's own frames."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time
from types import FrameType
from typing import Any

from _hvdrun import get_ident, recorders
from _hvdrun.recorders import Call
from _hvdrun.torch_frames import (
    C10D,
    VAGUE,
    call_name,
    frames_of_autograd,
    functional_collective,
    is_in_collective,
    is_saving,
    outermost_c10d_frame,
    outside_our_backend,
    position_of,
    was_seen_before,
)

NCCL = "nccl"
# A longer gap between two looks means that the process was suspended, which is not waiting.
_MAX_GAP = 2.0

_stat_files: dict[int, int] = {}  # By thread.


class CallWatcher:
    """Watches the thread that makes it, which is the one that calls init_process_group."""

    def __init__(self, c10d: Any, since: float) -> None:
        self._c10d = c10d
        self._ident, self._thread = get_ident(), threading.get_native_id()
        self._cpu_clock = time.pthread_getcpuclockid(self._ident)
        self._cpu_time = 0
        self._process_time = time.process_time()
        self._looked = time.monotonic()
        self._ages: dict[Any, float] = {}
        self._position: Any = None
        self._position_in_call: Any = None
        #: Whether the thread cannot go on until the first of the last pending() calls ends.
        self.is_blocked = False
        backends = str(c10d.get_backend()).replace("undefined", "gloo")
        self._recorders, self.lacking = recorders.find(backends, since)
        self._nccl = next((each for each in self._recorders if each.backend == NCCL), None)

    def pending(self) -> list[Call]:
        """What has not moved since the last look, oldest first. Call it about once a second."""
        before, self._looked = self._looked, time.monotonic()
        gap = min(self._looked - before, _MAX_GAP)
        innermost = sys._current_frames().get(self._ident)
        frame = outside_our_backend(innermost)
        name = call_name(frame)
        # PyTorch's older barrier for new groups polls, and every other wait uses no CPU at all.
        polls = frame is not None and frame.f_code.co_name == "_store_based_barrier"
        has_run = self._has_run(gap, is_in_our_backend=frame is not innermost)
        is_blocked = (polls or not has_run) and name is not None
        framed = self._call_of(frame, name) if frame and name and is_blocked else None
        calls = []
        for recorder in self._recorders:
            with self._unless_broken(recorder):
                recorded = [call for call in recorder.pending(is_blocked) if not call["ended"]]
                calls += _awaited(recorded, framed, recorder.backend == NCCL, name is None)
        # These may be waits for anything, as for autograd's thread or a GPU. They count only where
        # no recorder would show the collective, and only while no thread works.
        used, self._process_time = self._process_time, time.process_time()
        is_idle = self._process_time - used < gap / 4
        if framed and not calls and (name not in VAGUE or (self.lacking and is_idle)):
            calls = [framed]
        # A PyTorch whose arguments are not as expected must not cost the recorded calls.
        with contextlib.suppress(Exception):
            if connecting := self._connecting_nccl(frame, name):
                calls = calls or [connecting]
        ages, self._ages = self._ages, {}
        # A call may be in flight for long beside a rank that works, as an asynchronous save is.
        has_advanced = any(recorder.has_advanced for recorder in self._recorders)
        if has_advanced:
            ages = {}
        for call in calls:
            key = (call["group"], call["name"], call.get("id"))
            if has_run and call.get("in_background"):
                call["age"] = 0
                continue
            was_overtaken = has_advanced and call.get("age", 0) > gap
            first_age = 0 if was_overtaken else min(call.get("age", gap), _MAX_GAP)
            call["age"] = self._ages[key] = ages[key] + gap if key in ages else first_age
        calls.sort(key=lambda call: -call["age"])
        has_stood_still = self._has_stood_still(frame if calls else None)
        self.is_blocked = has_stood_still and (
            framed is not None or (not calls[0].get("in_background") and not is_saving(frame))
        )
        return calls

    def recent(self) -> list[Call]:
        calls = []
        for recorder in self._recorders:
            with self._unless_broken(recorder):
                calls += recorder.recent()
        return calls

    def operations(self, fresh: bool = True) -> int:
        """About how many calls have ended, by now or by the last pending()."""
        total = 0
        for recorder in self._recorders:
            with self._unless_broken(recorder):
                counts = recorder.counts() if fresh else recorder.last_counts
                total += sum(max(0, ended) for _, ended in counts.values())
        if self.lacking:
            with contextlib.suppress(Exception):
                return int(self._c10d.group.WORLD._get_sequence_number_for_group())
        return total

    def waits_now(self, innermost: FrameType | None) -> str | None:
        """The name of the call that the rank waits in, if this is its frame at the moment."""
        frame = outside_our_backend(innermost)
        name = call_name(frame)
        if name is not None and frame is not None:
            computes_too = name != "wait" and not frame.f_code.co_filename.endswith(C10D)
            return None if computes_too and not self._is_asleep() else name
        if self._nccl is not None and self._nccl in self._recorders:
            with self._unless_broken(self._nccl):
                return NCCL if self._nccl.is_in_collective() else None
        return None

    @property
    def uses_nccl(self) -> bool:
        return self._nccl is not None and bool(self._nccl.last_counts)

    def _connecting_nccl(self, frame: FrameType | None, name: str | None) -> Call | None:
        """The call that the rank has not left since the last look, in a process that uses CUDA.

        A group's first collective, and a pair's first message, wait for the other ranks to make a
        communicator. The thread may spin there, and the recorder does not have the call yet.
        """
        if self._nccl not in self._recorders or not sys.modules["torch"].cuda.is_initialized():
            return None
        frames = frames_of_autograd() if name == "backward" else [frame]
        inner = next((each for each in frames if each and is_in_collective(each)), None)
        before, self._position_in_call = (
            self._position_in_call,
            inner and position_of(inner),
        )
        if inner is None or not was_seen_before(inner) or before != self._position_in_call:
            return None
        if operator := functional_collective(inner):
            return self._call_in(*operator)
        return self._call_of(inner, str(call_name(inner)))

    def _has_run(self, seconds: float, is_in_our_backend: bool) -> bool:
        """Whether the thread has done more than to wait in the `seconds` since the last look."""
        before = self._cpu_time
        with contextlib.suppress(OSError):  # The thread may have ended.
            self._cpu_time = time.clock_gettime_ns(self._cpu_clock)
        used = (self._cpu_time - before) / 1e9
        if not is_in_our_backend:
            return used > 0
        # Our back end wakes to let signal handlers run, and may then wait long for a core.
        return used > seconds / 20 and not self._is_asleep()

    def _has_stood_still(self, frame: FrameType | None) -> bool:
        """Whether the thread is where it was at the last look, and has not used a disk.

        A thread that waits for a GPU spins, and may be on any line of the script.
        """
        before = self._position
        self._position = frame and (position_of(frame), self._disk_use())
        return frame is not None and before == self._position and self._state() != b"D"

    def _is_asleep(self) -> bool:
        return self._state() == b"S"

    def _state(self) -> bytes:
        return _stat_of(self._thread).rpartition(b")")[2][1:2]

    def _disk_use(self) -> bytes:
        path = f"/proc/self/task/{self._thread}/io"
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read()
        return b""

    @contextlib.contextmanager
    def _unless_broken(self, recorder: recorders.Recorder) -> Any:
        try:
            yield
        except Exception as error:
            self._recorders = [each for each in self._recorders if each is not recorder]
            self.lacking.append(f"has a flight recorder that cannot be read ({error!r})")

    def _call_of(self, frame: FrameType, name: str) -> Call:
        """Reads only the variables of PyTorch's own call: reading keeps their values alive."""
        outermost = outermost_c10d_frame(frame)
        if outermost is None:
            return {**self._call_in(name, None), "unknown_group": True}
        arguments = outermost.f_locals
        call = self._call_in(re.sub("^i(?=send|recv)", "", name), arguments.get("group"))
        if name == "new_group":
            members = arguments.get("ranks")
            call["members"] = [] if members is None else sorted(map(int, members))
        peers = (arguments.get(key) for key in ("src", "dst"))
        call["peers"] = [int(peer) for peer in peers if peer is not None]
        return call

    def _call_in(self, name: str, group: Any) -> Call:
        """`group` is a process group, its name, or None for the default one."""
        call: Call = {"name": name, "group": "", "members": [], "sequence": 0}
        if isinstance(group, str):
            group = self._c10d._resolve_process_group(group)
        if group is not None and group is not self._c10d.group.WORLD:
            world = getattr(self._c10d, "_world", None)
            ranks = world.pg_group_ranks if world else self._c10d._pg_group_ranks
            names = world.pg_names if world else self._c10d._pg_names
            call.update(group=names.get(group, ""), members=[*map(int, ranks.get(group, []))])
        return call


def _stat_of(thread: int) -> bytes:
    """The file stays open, because opening it would be a third of what a sample costs."""
    try:
        stat = os.pread(_stat_files[thread], 64, 0)
        # The script may have closed the descriptor, and may have a file of its own there now.
        if stat.startswith(b"%d (" % thread):
            return stat
    except (KeyError, OSError):
        pass
    with contextlib.suppress(OSError):
        _stat_files[thread] = os.open(f"/proc/self/task/{thread}/stat", os.O_RDONLY)
        return os.pread(_stat_files[thread], 64, 0)
    return b""


def _awaited(recorded: list[Call], framed: Call | None, on_gpu: bool, is_busy: bool) -> list[Call]:
    """The oldest collective of each group, and the send or receive that the rank waits in."""
    heads: dict[str, Call] = {}
    for call in recorded:
        if call["sequence"]:
            heads.setdefault(call["group"], call)
    calls = list(heads.values())
    for call in calls:
        call["in_background"] = is_busy and not on_gpu
        if framed and framed["name"] == call["name"] and len(calls) == 1:
            call["peers"] = framed.get("peers", [])
    # Gloo keeps a send or receive until the script has waited for it, which may be much later.
    transfers = [call for call in recorded if not call["sequence"]]
    name = framed["name"] if framed else ""
    if name.startswith(("send", "recv")):
        return calls + transfers[-1:]
    if on_gpu or name == "wait":
        return calls + sorted(transfers, key=lambda call: call["name"] != "recv")[:1]
    return calls
