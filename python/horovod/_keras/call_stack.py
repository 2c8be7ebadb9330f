"""Finds Keras's training loop on the call stack. It tells optimizers and callbacks too little."""

from __future__ import annotations

import traceback
from types import FrameType


def keras_frame(*names: str) -> FrameType | None:
    """The innermost running function of Keras that has one of these names."""
    for frame, _ in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name in names and package in ("keras", "tf_keras"):
            return frame
    return None
