"""Which lines of the script a rank has worked on in the last minute, from samples of its stack."""

from __future__ import annotations

import collections
import functools
import os
from types import CodeType, FrameType
from typing import Any, Optional, Tuple

#: proto/python_state.h has this number too.
SAMPLES_PER_SECOND = 20
SECONDS = 60.0
_MAX_LINES = 20
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

# The user's innermost frame, its line, and the innermost frame of all.
_Sample = Optional[Tuple[CodeType, int, CodeType]]


@functools.lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen "))
    return not (is_standard or "-packages/" in file or "/_hvdrun/" in file)


class Profile:
    def __init__(self) -> None:
        self._samples: collections.deque[_Sample] = collections.deque(
            maxlen=int(SECONDS * SAMPLES_PER_SECOND)
        )

    def add(self, frame: FrameType | None) -> None:
        """No frame stands for a moment in which the rank waits for others."""
        if frame is None:
            return self._samples.append(None)
        users: FrameType | None = frame
        while users is not None and not _is_users(users.f_code.co_filename):
            users = users.f_back
        users = users or frame  # The script may be an installed package.
        return self._samples.append((users.f_code, users.f_lineno, frame.f_code))

    def lines(self) -> list[dict[str, Any]]:
        """As `ProfileLine` in proto/sample.proto, with the largest share first."""
        callees: dict[tuple[CodeType, int], list[CodeType]] = {}
        for code, line, innermost in filter(None, self._samples):
            callees.setdefault((code, line), []).append(innermost)
        lines = []
        for (code, line), seen in sorted(callees.items(), key=lambda x: -len(x[1]))[:_MAX_LINES]:
            callee, count = collections.Counter(seen).most_common(1)[0]
            is_telling = callee is not code and count > len(seen) / 2
            lines.append(
                {
                    "where": f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}",
                    "inside": f"{callee.co_name} of {os.path.basename(callee.co_filename)}"
                    if is_telling
                    else "",
                    "share": len(seen) / len(self._samples),
                }
            )
        return lines
