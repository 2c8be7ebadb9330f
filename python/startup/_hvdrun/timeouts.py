"""Keeps the time-outs of torch.distributed in PyTorch's place, if the script has a breakpoint.

PyTorch cannot extend the time-out of a call that has begun, and the other ranks begin theirs before
they can hear of a breakpoint. So the groups of such a script get a very long time-out from the
start, and the agent, which can hold time-outs, ends the job after the one that the script gave.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from datetime import timedelta
from typing import Any, Iterator

import _hvdrun

# PyTorch's store counts milliseconds in 31 bits.
_LONG = timedelta(days=20)

# The script's time-outs in seconds: init_process_group's, and each group's by its name.
_first_limit = 0.0
_limits: dict[str, float] = {}
_warning = ""


def patch(c10d: Any) -> None:
    plain_init = c10d.init_process_group

    @functools.wraps(plain_init)
    def init_process_group(*arguments: Any, **keywords: Any) -> Any:
        with contextlib.suppress(Exception):  # PyTorch says what is wrong with the arguments.
            given = inspect.signature(plain_init).bind(*arguments, **keywords)
            if _hvdrun.is_rank() and _take_over(c10d, given.arguments):
                arguments, keywords = given.args, given.kwargs
        return plain_init(*arguments, **keywords)

    c10d.init_process_group = init_process_group


def limit(pending: list[Any]) -> float:
    """The time-out that the agent is to keep for the first of these calls or for init, or 0."""
    if not pending or not _first_limit:
        return _first_limit
    call = pending[0]
    has_own = call["name"] == "monitored_barrier" or call.get("timeout", 0) > 0
    if has_own and call.get("timeout") != _LONG.total_seconds():
        return 0
    return _limits.get(call["group"]) or max(_first_limit, *_limits.values(), 0)


def take_warning() -> str:
    """What a debugger is to say at its first stop."""
    global _warning
    text, _warning = _warning, ""
    return text


def _take_over(c10d: Any, arguments: dict[str, Any]) -> bool:
    global _first_limit, _warning
    backend = str(arguments.get("backend")).lower()
    default = getattr(c10d, "default_pg_nccl_timeout", None) if backend == "nccl" else None
    seconds = (arguments.get("timeout") or default or c10d.default_pg_timeout).total_seconds()
    place = _find_breakpoint()
    if place is None:
        if backend != "hvd" and not (backend == "gloo" and _hvdrun.replaces_gloo()):
            _warning = (
                f"hvdrun: warning: PyTorch's time-out of {seconds:g} s goes on, because "
                "init_process_group() found no breakpoint in the script\n"
            )
        return False
    if not _first_limit:
        _lengthen_groups(c10d)
        if _hvdrun.variables.get("HOROVOD_RANK") == "0":
            print(
                f"hvdrun: {place} has a breakpoint, so hvdrun keeps PyTorch's time-outs, "
                "and ends the job at one",
                file=sys.stderr,
            )
    _limits.clear()
    _first_limit, arguments["timeout"] = seconds, _LONG
    return True


def _lengthen_groups(c10d: Any) -> None:
    plain = c10d._new_process_group_helper

    @functools.wraps(plain)
    def new_group(*arguments: Any, **keywords: Any) -> Any:
        given = inspect.signature(plain).bind(*arguments, **keywords)
        timeout = given.arguments.get("timeout")
        if isinstance(timeout, timedelta):
            seconds = _first_limit if timeout == _LONG else timeout.total_seconds()
            _limits[str(given.arguments.get("group_name"))] = seconds
            given.arguments["timeout"] = _LONG
        return plain(*given.args, **given.kwargs)

    c10d._new_process_group_helper = new_group


@functools.lru_cache(maxsize=None)
def _find_breakpoint() -> str | None:
    """Returns the place of a call of breakpoint() or set_trace()."""
    if os.environ.get("PYTHONBREAKPOINT") == "0":
        return None
    for name, source in _sources():
        if b"breakpoint" not in source and b"set_trace" not in source:
            continue
        import ast

        with contextlib.suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(source)):
                called = node.func if isinstance(node, ast.Call) else None
                word = getattr(called, "id", None)
                if word == "breakpoint" or getattr(called, "attr", word) == "set_trace":
                    return f"{name}:{getattr(node, 'lineno', 0)}"
    return None


def _sources() -> Iterator[tuple[str, bytes]]:
    """The imported files in the script's directory and in the working directory, but no library."""
    if sys.argv[:1] == ["-c"] and len(words := getattr(sys, "orig_argv", [])) > len(sys.argv):
        yield "<string>", os.fsencode(words[-len(sys.argv)])
    script = getattr(sys.modules["__main__"], "__file__", ".")
    folders = tuple(
        os.path.join(os.path.abspath(each), "") for each in (".", os.path.dirname(script))
    )
    libraries = (os.path.join(os.path.dirname(os.__file__), ""), "/proc/")
    for module in list(sys.modules.values()):
        with contextlib.suppress(AttributeError, KeyError, OSError, TypeError):
            # Any plain access to a lazy module would load it.
            path = object.__getattribute__(module, "__dict__")["__file__"]
            if "-packages/" in path or path.startswith(libraries) or not path.endswith(".py"):
                continue
            if os.path.abspath(path).startswith(folders):
                with open(path, "rb") as file:
                    yield os.path.basename(path), file.read()
