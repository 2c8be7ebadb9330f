"""Results of collectives, kept for a worker that will make the same calls later."""

from __future__ import annotations

import os
from array import array
from collections import Counter

from horovod.common import _objects

LIMIT_VARIABLE = "HVDRUN_REPLAY_LIMIT_MB"
_DEFAULT_LIMIT_MB = 1024
# This also ends the recording in a script that trains without elastic.run.
MAX_RESULTS = 50_000


def limit_in_mb() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise ValueError(f"{LIMIT_VARIABLE} must be a whole number, not {text!r}")
    return int(text)


class ReplayLog:
    """Each signature's results in order, each followed by a byte that says it is complete.

    The runtime writes to the arrays whenever an operation is waited for, so none is ever freed.
    """

    def __init__(self) -> None:
        self._results: dict[bytes, list[array[int]]] = {}
        self._taken: Counter[bytes] = Counter()
        self._count = self._bytes = 0
        self.is_full = False
        self.is_whole = True  # Whether it has the result of every operation that it was shown.

    def is_empty(self) -> bool:
        return self.is_whole and not self._results

    def reserve(self, signature: bytes, size: int) -> int:
        """The address for a result, or 0. A negative size means that the ranks' results differ."""
        self._count += 1
        self._bytes += max(size, 0)
        self.is_full = self._count > MAX_RESULTS or self._bytes > limit_in_mb() << 20
        is_kept = size >= 0 and not self.is_full
        self.is_whole = self.is_whole and is_kept
        result = array("B", [0]) * (size + 1 if is_kept else 1)
        self._results.setdefault(signature, []).append(result)
        return result.buffer_info()[0] if is_kept else 0

    def expects(self, signature: bytes) -> bool:
        """Whether it was shown such an operation more often than take() has been called."""
        return self._taken[signature] < len(self._results.get(signature, ()))

    def take(self, signature: bytes) -> int:
        """The address of the next result with this signature, or 0 if that was not kept."""
        if not self.expects(signature):
            return 0
        result = self._results[signature][self._taken[signature]]
        self._taken[signature] += 1
        return result.buffer_info()[0] if result[-1] else 0

    def of_rank_0(self, is_wanted: bool) -> ReplayLog:
        """Collective. Returns rank 0's log where it is wanted, and this one elsewhere."""
        sizes = {signature: list(map(len, each)) for signature, each in self._results.items()}
        outline = sizes, self.is_full, self.is_whole
        copy = ReplayLog()
        theirs = _objects.broadcast_object(outline, 0, "elastic.record")
        sizes, copy.is_full, copy.is_whole = theirs
        for signature, each in sizes.items():
            for i, size in enumerate(each):
                is_root = theirs is outline
                result = self._results[signature][i] if is_root else array("B", [0]) * size
                _objects.broadcast_in_place(result, "elastic.result")
                if is_wanted:
                    copy._results.setdefault(signature, []).append(result)
        return copy if is_wanted and theirs is not outline else self
