"""This process's Python stacks, in the form of `py-spy dump --json`, and with their loops."""

from __future__ import annotations

import dis
import functools
import sys
import threading
from types import CodeType, FrameType
from typing import Any, Iterator

import _hvdrun


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def _lines(code: CodeType, start: int, end: int) -> list[int]:
    return [line for offset, line in dis.findlinestarts(code) if line and start <= offset < end]


def _loops(frame: FrameType) -> list[list[int]]:
    """The first and last line of each `for` loop that the frame is in, outermost first."""
    loops = []
    for instruction in dis.get_instructions(frame.f_code):
        start, end = instruction.offset, instruction.argval
        if instruction.opname == "FOR_ITER" and start <= frame.f_lasti < end:
            first = _lines(frame.f_code, 0, start + 1)[-1]
            loops.append([first, max([first, *_lines(frame.f_code, start, end)])])
    return loops


def calls_wait(code: CodeType, offset: int) -> bool:
    """Whether the instruction is on a line that calls a method `wait`, which a Work has in C++."""
    return "wait" in code.co_names and _line_calls_wait(code, offset)  # Hashing code is slow.


@functools.lru_cache(maxsize=256)
def _line_calls_wait(code: CodeType, offset: int) -> bool:
    line_start = max(start for start, _ in dis.findlinestarts(code) if start <= offset)
    before = [each for each in dis.get_instructions(code) if line_start <= each.offset < offset]
    names = [each.argval for each in before if each.opname != "LOAD_CONST"]
    return "wait" in names and "os" not in names


def _describe(frame: FrameType) -> dict[str, Any]:
    code = frame.f_code
    is_users = "-packages/" not in code.co_filename
    return {
        "filename": code.co_filename,
        "line": frame.f_lineno or 0,
        "name": code.co_name,
        "loops": _loops(frame) if is_users else [],
    }


def other_threads() -> list[dict[str, Any]]:
    known = {thread.ident: thread for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[_hvdrun.get_ident()]
    return [
        {
            "thread_name": getattr(known.get(ident), "name", ""),
            "os_thread_id": getattr(known.get(ident), "native_id", 0),
            "frames": [_describe(each) for each in frames_from(frame)],
        }
        for ident, frame in frames.items()
    ]
