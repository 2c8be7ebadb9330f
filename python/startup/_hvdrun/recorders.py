"""Reads PyTorch's flight recorders. The interface is private, so any surprise here is expected."""

from __future__ import annotations

import functools
import json
import os
import re
import sys
import time
from typing import Any

#: A collective, send or receive. proto/sample.proto describes the keys.
Call = Any

# Each back end's function, and the arguments that choose its recorder.
_DUMPS = {
    "gloo": ("_dump_fr_trace_json", {}),
    "hvd": ("_dump_fr_trace_json", {"backend": "hvd"}),
    "nccl": ("_dump_nccl_trace_json", {}),
}
_POINT_TO_POINT = re.compile(r"(send|recv) \d+(?:->|<-)(\d+|\?)")
# All ranks must give these the same shapes. The others' may differ.
_SYMMETRIC = ("all_reduce", "allreduce", "broadcast", "reduce", "all_gather_base")
_RECENT_CALLS = 3


class Recorder:
    """The recorder of one back end. Raises AttributeError if this PyTorch has none."""

    def __init__(self, backend: str, since: float) -> None:
        self.backend = backend
        self._since = since  # Older entries are of groups that were destroyed, and had these names.
        self.has_advanced = False  # Whether a call has ended between the last two pending().
        name, arguments = _DUMPS[backend]
        dump = getattr(sys.modules["torch._C._distributed_c10d"], name)
        self._dump = functools.partial(dump, **arguments)
        self.last_counts: dict[str, tuple[int, int]] = {}

    def counts(self) -> dict[str, tuple[int, int]]:
        """The numbers of each group's last call to begin, and of its last to end."""
        return {name: (began, ended) for name, (began, _, ended) in self._status().items()}

    def is_in_collective(self) -> bool:
        """Whether a GPU was, when PyTorch's watchdog last looked, which it does ten times a second.

        Only TORCH_NCCL_ENABLE_TIMING=1 shows when a call starts on the GPU, and that makes the
        watchdog more likely to hang. Without it, a call counts while it is behind computation too.
        """
        groups = self._status().values()
        return any((began if start < 0 else start) > ended for began, start, ended in groups)

    def _status(self) -> dict[str, list[int]]:
        groups = json.loads(self._dump(False, False)).get("pg_status", {})
        keys = [f"last_{stage}_collective" for stage in ("enqueued", "started", "completed")]
        return {name: [int(each.get(key, -1)) for key in keys] for name, each in groups.items()}

    def pending(self, thread_is_blocked: bool) -> list[Call]:
        """The calls in flight, oldest first, if one may have been since this was last called.

        Entries cost ten times as much as the counts. NCCL's are also read by querying CUDA events,
        which would spoil the capture of a CUDA graph that has just begun.
        """
        before, self.last_counts = self.last_counts, self.counts()
        self.has_advanced = any(
            now[1] > before.get(name, (0, -1))[1] for name, now in self.last_counts.items()
        )
        is_stuck = any(
            now[0] != now[1] and before.get(name) == now for name, now in self.last_counts.items()
        )
        return self._calls(only_active=True) if is_stuck or thread_is_blocked else []

    def recent(self) -> list[Call]:
        """The last few collectives of each group, newest first, whether or not they have ended."""
        by_group: dict[str, list[Call]] = {}
        for call in reversed(self._calls(only_active=False)):
            calls = by_group.setdefault(call["group"], [])
            if call["sequence"] and len(calls) < _RECENT_CALLS:
                calls.append(call)
        return sorted((call for calls in by_group.values() for call in calls), key=_age)

    def entries(self) -> list[dict[str, Any]]:
        """All that it has, as PyTorch describes them, oldest first."""
        return list(json.loads(self._dump(True, False)).get("entries", []))

    def _calls(self, only_active: bool) -> list[Call]:
        dump = json.loads(self._dump(True, only_active))
        members = {name: json.loads(each["ranks"]) for name, each in dump["pg_config"].items()}
        # A group of our back end outlives a failed call, which stays unfinished in the recorder.
        ours = sys.modules.get("horovod._torch_backend._group") if self.backend == "hvd" else None
        since = max(self._since, getattr(ours, "last_failure", 0))
        entries = (
            each for each in dump.get("entries", []) if each["time_created_ns"] > since * 1e9
        )
        calls = (_call(entry, members) for entry in entries)
        return [call for call in calls if call is not None]


def _age(call: Call) -> float:
    return float(call["age"])


def _call(entry: dict[str, Any], members_of: dict[str, list[int]]) -> Call | None:
    group, description = entry["process_group"]
    name = entry["profiling_name"].partition(":")[2].strip("_")
    # No members means all ranks, so that what a rank reports does not grow with the job.
    members = [] if description == "default_pg" else members_of.get(group, [])
    call = {
        "id": entry["record_id"],
        "name": re.sub("_base$|^all_reduce_(?=barrier)", "", name),
        "group": group,
        "description": "" if description == "undefined" else description,
        "members": members,
        "sequence": entry["collective_seq_id"],
        "age": max(0, time.time() - entry["time_created_ns"] / 1e9),
        "timeout": entry.get("timeout_ms", 0) / 1000,
        "ended": entry["retired"] or entry["state"] == "completed",
    }
    if name in _SYMMETRIC:
        shapes = zip(entry["input_dtypes"], entry["input_sizes"])
        call["shapes"] = " ".join(f"{dtype}{size}" for dtype, size in shapes)[:200]
    if match := _POINT_TO_POINT.fullmatch(name):
        call.update(name=match[1], sequence=0)
        if match[2] != "?":
            call["peers"] = [members[int(match[2])] if members else int(match[2])]
    elif entry["is_p2p"]:
        return None  # NCCL records a batch beside the sends and receives that are in it.
    return call


def find(backends: str, since: float) -> tuple[list[Recorder], list[str]]:
    """Returns the recorders that work, and why there is none for each other back end in use."""
    found, lacking = [], []
    sizes = (os.environ.get(f"TORCH_{name}_BUFFER_SIZE") for name in ("FR", "NCCL_TRACE"))
    is_off = next(filter(None, sizes), None) == "0"
    for backend in _DUMPS:
        try:
            recorder = Recorder(backend, since)
            recorder.counts()
        except Exception:
            if backend in backends:
                lacking.append(f"has no flight recorder for {backend}")
        else:
            found.append(recorder)
    if is_off:
        return [], ["has its flight recorder turned off"]
    if not any(backend in backends for backend in _DUMPS):
        lacking.append(f"has no flight recorder for {backends}")
    return found, lacking
