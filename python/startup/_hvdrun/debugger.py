"""Connects pdb, and any other debugger that reads the standard input, to the launcher's prompt.

A stop is one visit to the debugger, and has one connection to the agent: proto/debugging.h. All
ranks' time-outs are held while it lasts.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import socket
import sys
import threading
import weakref
from types import FrameType
from typing import Any

import _hvdrun
from _hvdrun import agent

_END_OF_INPUT = b"\x04\n"
_MAX_MESSAGE = 16_000
_MAX_PROMPT = 200
# Of one command, so that a command that prints for ever fills no memory on its way.
_MAX_OUTPUT = 500_000


class _Released(BaseException):
    """The job is ending. A debugger would swallow any other exception, and prompt again."""


class _Thread(threading.local):
    stop: _Stop | None = None
    hook: _HookCall | None = None


_thread = _Thread()
# Threads take turns too, because they share the streams, and may share a debugger.
_turn = _hvdrun.RLock()


def _forget_parent() -> None:
    global _turn
    _thread.stop, _turn = None, _hvdrun.RLock()


os.register_at_fork(after_in_child=_forget_parent)


class _Stop:
    """Until close(), this thread's sys.stdin and sys.stdout are the prompt's, if `redirects`."""

    def __init__(self, frame: FrameType | None, redirects: bool) -> None:
        """Raises OSError if the agent cannot be reached, or serves another user."""
        _turn.acquire()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(_turn.release)
            self._socket, worker = agent.connect("-debugger")
            self._lines = self._socket.makefile("rb")
            self._last_line, self._written = "", 0
            self._send("B", f"{worker} {_place(frame)}")
            if not self._lines.readline():
                raise ConnectionError("the agent has refused the debugger")
            on_failure.pop_all()
        _thread.stop = self
        self._plain = _redirect() if redirects else {}
        if (timeouts := sys.modules.get("_hvdrun.timeouts")) is not None:
            self.write(timeouts.take_warning())

    def write(self, text: str) -> None:
        before, self._written = self._written, self._written + len(text)
        if before > _MAX_OUTPUT:
            self._last_line = text[-_MAX_PROMPT:].rpartition("\n")[2]  # It may be the prompt.
            return
        if self._written > _MAX_OUTPUT:
            text = text[: _MAX_OUTPUT - before] + "\nhvdrun: the rest of this output is left out\n"
        lines, line_end, self._last_line = (self._last_line + text).rpartition("\n")
        lines += line_end
        for start in range(0, len(lines), _MAX_MESSAGE):
            self._send("W", lines[start : start + _MAX_MESSAGE])

    def readline(self) -> str:
        self._send("R", self._last_line[-_MAX_MESSAGE:])
        self._last_line, self._written = "", 0
        _thread.stop = None  # What a signal's handler prints meanwhile is the script's output.
        try:
            line = self._lines.readline()
        except KeyboardInterrupt as interrupt:
            raise _Released from interrupt
        except OSError:
            line = b""
        finally:
            _thread.stop = self
        if not line:
            raise _Released
        return "" if line == _END_OF_INPUT else line.decode(errors="replace")

    def close(self, is_stepping: bool = False) -> None:
        if _thread.stop is not self:
            return  # This is a child that was forked during the stop.
        if self._last_line:
            self.write("\n")
        if is_stepping:
            self._send("S", "")
        _restore(self._plain)
        _thread.stop = None
        _turn.release()
        with contextlib.suppress(OSError), self._socket, self._lines:
            self._socket.shutdown(socket.SHUT_RDWR)  # Such a child has the socket too.

    def _send(self, kind: str, text: str) -> None:
        message = (kind + text.replace("\0", "\\0") + "\0").encode(errors="backslashreplace")
        with contextlib.suppress(OSError):  # The next read finds out.
            self._socket.sendall(message, socket.MSG_NOSIGNAL)


class _Stream:
    """It is the prompt for a thread that has stopped, and the plain stream for any other."""

    def __init__(self, plain: Any) -> None:
        self._plain = plain

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def __iter__(self) -> Any:
        return iter(self.readline, "")

    def write(self, text: str) -> int:
        (_thread.stop or _thread.hook or self._plain).write(text)
        return len(text)

    def readline(self, *size: int) -> str:
        if _thread.stop is None and _thread.hook is not None:
            _thread.hook.begin_stop()
        if _thread.stop is None:
            return str(self._plain.readline(*size))
        try:
            return _thread.stop.readline()
        except _Released:
            if _thread.hook is None:
                raise
            return ""


class _HookCall:
    """A call of what PYTHONBREAKPOINT names. It stops only if it reads input, as a shell does."""

    def __init__(self, call: Any, frame: FrameType) -> None:
        self._frame = frame
        self._stop: _Stop | None = None
        self._plain = _redirect()
        self._last_line = ""  # It is held back, because it may be a prompt.
        # Python drops the call as soon as it has returned.
        self._call: Any = weakref.ref(call, lambda _: self.end())

    def write(self, text: str) -> None:
        lines, line_end, self._last_line = (self._last_line + text).rpartition("\n")
        self._plain["stdout"].write(lines + line_end)

    def begin_stop(self) -> None:
        with contextlib.suppress(OSError):
            self._stop = _Stop(self._frame, redirects=True)
            self._stop.write(self._last_line)
            self._last_line = ""

    def end(self) -> None:
        self._call = _thread.hook = None
        if self._stop is not None:
            self._stop.close()
        _restore(self._plain)
        sys.stdout.write(self._last_line)


def _redirect() -> dict[str, Any]:
    plain = {"stdin": sys.stdin, "stdout": sys.stdout}
    sys.stdin, sys.stdout = _Stream(sys.stdin), _Stream(sys.stdout)
    return plain


def _restore(plain: dict[str, Any]) -> None:
    for name, stream in plain.items():
        if isinstance(getattr(sys, name), _Stream):
            setattr(sys, name, stream)


def prepare_hook() -> Any:
    """Returns what breakpoint() is to call."""
    name = os.environ.get("PYTHONBREAKPOINT", "")
    if name == "0":
        return sys.__breakpointhook__
    # A data loader's process does not watch its imports.
    patch(__import__("pdb"))
    # Streams that are redirected already belong to another call, perhaps of another thread.
    is_free = not isinstance(sys.stdin, _Stream) and _is_standard_input(sys.stdin)
    if name in ("", "pdb.set_trace") or not is_free:
        return sys.__breakpointhook__
    call = functools.partial(sys.__breakpointhook__)
    _thread.hook = _HookCall(call, sys._getframe(2))
    return call


def patch(pdb: Any) -> None:
    plain_interaction, plain_reset = pdb.Pdb.interaction, pdb.Pdb.reset
    if plain_interaction.__module__ == __name__:
        return

    def reset(debugger: Any) -> None:
        """A debugger calls this before it traces, and would otherwise step into _HookCall.end()."""
        if _thread.hook is not None and _thread.stop is None:
            _thread.hook.end()
        plain_reset(debugger)

    def interaction(debugger: Any, frame: FrameType | None, traceback: Any) -> Any:
        # A debugger that has its own socket or terminal only gets the time-outs held.
        redirects = _is_standard_input(sys.stdin if debugger.use_rawinput else debugger.stdin)
        try:
            stop = None if _thread.stop else _Stop(frame, redirects)
        except OSError:
            stop = None
        if stop is None:
            return plain_interaction(debugger, frame, traceback)
        # Ctrl-C is for the whole job, so it must not lead back here after `continue`.
        debugger.nosigint = True
        is_stepping = False
        try:
            with _at_prompt(debugger) if redirects else contextlib.nullcontext():
                plain_interaction(debugger, frame, traceback)
            is_stepping = frame is not None and _is_stepping(debugger)
        except _Released as release:
            debugger.forget()
            debugger.set_continue()
            if release.__cause__ is not None:
                raise release.__cause__ from None
        finally:
            stop.close(is_stepping)
        return None

    pdb.Pdb.interaction, pdb.Pdb.reset = interaction, reset


class _BetweenStops(io.StringIO):
    """Keeps what a debugger writes just before it stops, such as `--Return--`."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.plain = plain


@contextlib.contextmanager
def _at_prompt(debugger: Any) -> Any:
    stdin, stdout = debugger.stdin, debugger.stdout
    if isinstance(stdout, _BetweenStops):
        sys.stdout.write(stdout.getvalue())
        stdout = stdout.plain
    debugger.stdin, debugger.stdout = sys.stdin, sys.stdout
    try:
        yield
    finally:
        debugger.stdin = stdin
        debugger.stdout = _BetweenStops(stdout) if _is_stepping(debugger) else stdout


def _is_stepping(debugger: Any) -> bool:
    """`continue` sets the line to -1, and so does `return` in a generator, with a frame."""
    is_continuing = debugger.stoplineno == -1 and debugger.returnframe is None
    return not is_continuing and not debugger.quitting


def _is_standard_input(stream: Any) -> bool:
    """`multiprocessing` gives its children /dev/null."""
    try:
        own = os.fstat(stream.fileno())
        return any(os.path.samestat(own, os.stat(each)) for each in (os.devnull, 0))
    except (AttributeError, OSError, ValueError):
        return False


def _place(frame: FrameType | None) -> str:
    if frame is None:
        return "an exception"
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
