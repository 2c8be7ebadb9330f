"""While a rank is at a breakpoint, hvdrun's agent holds the time-outs: proto/debugging.h."""

from __future__ import annotations

import os
import sys
import time
from typing import Callable


def extension(timeout: float) -> float:
    """What is left of a time-out that counts from the last hold. Call it once the time is up."""
    try:
        with open(os.environ["HVDRUN_HOLD"], "rb") as file:
            held_at = int.from_bytes(file.read(8), sys.byteorder) / 1e9
    except (KeyError, OSError):
        held_at = 0
    return timeout + min(held_at - time.monotonic(), 0) if held_at else 0


def wait_out_hold(wait: Callable[[float], bool], timeout: float) -> bool:
    """Goes on with a wait whose time is up, for as long as holds allow. Returns its result."""
    while (left := extension(timeout)) > 0:
        if wait(left):
            return True
    return False
