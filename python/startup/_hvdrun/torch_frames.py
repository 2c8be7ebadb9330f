"""Tells from a thread's frames which of PyTorch's calls it is in."""

from __future__ import annotations

import re
import signal
import sys
from types import FrameType
from typing import Any

from _hvdrun import get_ident
from _hvdrun.stacks import calls_wait, frames_from

C10D = "torch/distributed/distributed_c10d.py"
_AUTOGRAD = ("torch/autograd/__init__.py", "torch/autograd/graph.py")
_DDP = "torch/nn/parallel/distributed.py"
# DTensor and compiled graphs call collectives as operators, and wait for them so.
_OPERATORS = ("torch/_ops.py", "torch/distributed/_functional_collectives.py")
_FUNCTIONAL_COLLECTIVE = re.compile(r"_c10d_functional\w*\.(?!wait|_wrap)(\w+?)_?(\.\w+)?")
_OUR_BACKEND = "horovod/_torch_backend/"
#: These names of call_name() may be waits for anything.
VAGUE = ("backward", "wait", "operator")


def call_name(frame: FrameType | None) -> str | None:
    """What the frame calls, if that may wait for other ranks."""
    if frame is None:
        return None
    code = frame.f_code
    if code.co_filename.endswith(C10D):
        return (outermost_c10d_frame(frame) or frame).f_code.co_name
    if code.co_filename.endswith(_AUTOGRAD):
        return "backward"
    if code.co_filename.endswith(_OPERATORS) or "/torchinductor_" in code.co_filename:
        return "operator"
    if calls_wait(code, frame.f_lasti):
        return "wait"
    is_distributed = is_in_ddp(frame) or code.co_name.startswith(("_sync_params", "_verify_param"))
    return "DistributedDataParallel" if is_distributed else None


def is_in_ddp(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_filename.endswith(_DDP)


def outermost_c10d_frame(frame: FrameType) -> FrameType | None:
    """The public function that the thread is in, if its innermost frame is c10d's."""
    found = None
    for each in frames_from(frame):
        file = each.f_code.co_filename
        if "torch/distributed/" not in file:
            break
        if file.endswith(C10D) and not each.f_code.co_name.startswith("_"):
            found = each
    return found if frame.f_code.co_filename.endswith(C10D) else None


def outside_our_backend(frame: FrameType | None) -> FrameType | None:
    """The innermost such frame, so that a call looks as it does with Gloo."""
    while frame is not None and _OUR_BACKEND in frame.f_code.co_filename:
        frame = frame.f_back
    return frame


def functional_collective(innermost: FrameType) -> tuple[str, Any] | None:
    """The name and the group of the collective that the thread calls as an operator."""
    for frame in frames_from(innermost):
        # An operator's derivative may be registered in Python, which then dispatches it again.
        if not frame.f_code.co_filename.endswith((_OPERATORS[0], "torch/_library/autograd.py")):
            break
        if frame.f_code.co_name == "__call__":
            arguments = frame.f_locals
            match = _FUNCTIONAL_COLLECTIVE.fullmatch(str(arguments.get("self")))
            if match is None:
                return None
            given = (*arguments["args"], arguments["kwargs"].get("group_name"))
            # Only the reduction's name comes before the group's.
            groups = [each for each in given if type(each).__name__ in ("str", "ProcessGroup")]
            return match[1], groups[-1]
    return None


def is_in_collective(frame: FrameType) -> bool:
    return call_name(frame) not in (None, *VAGUE) or functional_collective(frame) is not None


def frames_of_autograd() -> list[FrameType | None]:
    """The innermost frames of the other threads that native code has started, as autograd's are."""
    frames = sys._current_frames()
    del frames[get_ident()]  # It would make a cycle, which would keep the script's tensors too.
    return [
        frame
        for frame in frames.values()
        if not [*frames_from(frame)][-1].f_code.co_filename.endswith("threading.py")
    ]


def position_of(frame: FrameType) -> tuple[int, int]:
    return id(frame), frame.f_lasti


def was_seen_before(frame: FrameType) -> bool:
    """Marks a frame of PyTorch's, in a way that only a debugger in that frame could notice.

    The next call's frame may have the same id, and a reference would keep the script's tensors.
    """
    is_new, frame.f_trace_lines = frame.f_trace_lines, False
    return not is_new


def is_saving(frame: FrameType | None) -> bool:
    """Whether the thread handles SIGTERM, which it may do for long on one line."""
    handler = signal.getsignal(signal.SIGTERM)
    handler = getattr(handler, "func", handler)
    code = getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
    return any(each.f_code is code for each in frames_from(frame))
