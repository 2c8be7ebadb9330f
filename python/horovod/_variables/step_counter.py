"""Reads and sets the native counters of python/step_counts.h."""

from __future__ import annotations

import ctypes


class StepCounter:
    """The base of an object whose `steps` a compiled program can count by `key`."""

    library: ctypes.CDLL
    key: int

    @property
    def steps(self) -> int:
        return int(self.library.hvd_step_count(self.key))

    @steps.setter
    def steps(self, steps: int) -> None:
        self.library.hvd_set_step_count(self.key, steps)
