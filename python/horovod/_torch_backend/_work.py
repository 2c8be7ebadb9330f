"""The Work of an asynchronous call, and its futures."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import threading
import time
from datetime import timedelta
from typing import Any, Callable, Optional

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import WorkResult
from torch.futures import Future

from horovod import _native
from horovod._torch_backend._buffers import Described, share_memory
from horovod._torch_backend._completer import completer
from horovod._torch_backend._group import Group
from horovod._torch_backend._hold import extension, wait_out_hold

#: Runs once when an operation has succeeded, to put its results where the caller expects them.
Finish = Optional[Callable[[_native.Request], None]]

#: Each asynchronous request takes the next.
keys = itertools.count(1)
# The end of a backward pass waits this long for each operation whose future was taken in it.
_BACKWARD_WAIT = 0.1


class _Thread(threading.local):
    runs_callbacks = False


_thread = _Thread()


class Work(dist.Work):
    """A collective's time runs from its submission. As in Gloo, a message's runs from wait()."""

    def __init__(
        self,
        group: Group,
        call: str,
        request: _native.Request,
        key: int,
        tensors: list[Described],
        outputs: list[Tensor],
        finish: Finish,
        timeout: float | None,
    ) -> None:
        super().__init__()
        self.group, self.key, self.is_collective = group, key, timeout is not None
        self.call, self._request, self._outputs, self._finish = call, request, outputs, finish
        self.tensors, self._timeout = tensors, timeout
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        # Its holder ends the operation and runs the callbacks, so a wait returns only after those.
        self._lock = threading.RLock()
        self._outcome: WorkResult | None = None
        self._error: Exception | None = None
        self._future: Future[Any] | None = None
        self._result_future: Future[Any] | None = None
        completer.add(key, self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """The operation goes on if `timeout` passes before its own."""
        if timeout is None or timeout.total_seconds() <= 0:
            self.join()
        elif not self.ends_within(seconds := timeout.total_seconds()):
            raise dist.DistBackendError(
                f"hvd: a wait for {self.call} timed out after {seconds:g} s"
            )
        if self._error is not None:
            raise self._error
        return True

    def join(self) -> None:
        if self.is_collective:
            self.poll(math.inf)
        elif not self.ends_within(self.group.timeout):
            self._time_out(self.group.timeout)

    def ends_within(self, seconds: float) -> bool:
        """As poll(), for a time-out, which a breakpoint holds."""
        return self.poll(seconds) or wait_out_hold(self.poll, seconds)

    def poll(self, seconds: float = 0.0) -> bool:
        """Whether it has ended within that time."""
        error = None
        try:
            while self._outcome is None:
                left = self._deadline - time.monotonic()
                if self._request.wait(min(seconds, left)):
                    break
                if seconds < left:
                    return False
                if (more := extension(self._timeout or 0)) > 0:
                    self._deadline, seconds = time.monotonic() + more, seconds - max(left, 0)
                else:
                    self._time_out(self._timeout or 0)
        except _native.CommunicatorError as failure:
            error = self.group.exception(self.call, failure)
        with self._lock:
            if self._outcome is None:
                error = error or self._run_finish()
                self._end(WorkResult.COMM_ERROR if error else WorkResult.SUCCESS, error)
        return True

    def cancel(self) -> None:
        self._request.cancel()

    def is_completed(self) -> bool:
        return self.poll()

    def source_rank(self) -> int:
        self.wait()
        return self.group.root_ranks.index(self._request.result(0)[2])

    def result(self) -> list[Tensor]:
        if not self.poll():
            raise RuntimeError("the work must be completed before result(); call wait() first")
        return self._outputs

    def get_future(self) -> Future[Any]:
        with self._lock:
            if self._future is None:
                self._future = Future()
                if self._outcome is None:
                    self._request.watch()
                else:
                    self._complete(self._future)
        if _thread.runs_callbacks:
            # The callback may wait for this future, and keeps the thread that would complete it.
            self.join()
        elif self.is_collective and torch._C._current_graph_task_id() != -1:
            # DDP is about to sleep on the future. A thread that waits here moves the data itself.
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(functools.partial(self.poll, _BACKWARD_WAIT))
            # A hook's callbacks may start collectives. All ranks start those before the next
            # bucket's only if that one waits for them.
            if sys._getframe(1).f_code.co_name != "_engine_run_backward":
                self.group.hooked = self
        return self._future

    def get_future_result(self) -> Future[Any]:
        """PyTorch's flight recorder asks for this after every call, so it wakes no thread."""
        with self._lock:
            if self._result_future is None:
                self._result_future = Future()
                if self._outcome is not None:
                    self._result_future.set_result(self._outcome.value)
        return self._result_future

    def _time_out(self, seconds: float) -> None:
        with self._lock:
            if self._outcome is None:
                error = self.group.time_out(self.call, seconds, self._request)
                self._end(WorkResult.TIMEOUT, error)

    def _run_finish(self) -> Exception | None:
        try:
            if self._finish is not None:
                self._finish(self._request)
        except Exception as error:
            return error
        return None

    def _end(self, outcome: WorkResult, error: Exception | None) -> None:
        self._error, self._finish, self._outcome = error, None, outcome
        completer.unfinished.pop(self.key, None)
        before, _thread.runs_callbacks = _thread.runs_callbacks, True
        # A callback may ask for either future, which is then complete from the start.
        future, result_future = self._future, self._result_future
        try:
            if result_future is not None:
                result_future.set_result(outcome.value)
            if future is not None:
                self._complete(future)
        finally:
            _thread.runs_callbacks = before

    def _complete(self, future: Future[Any]) -> None:
        if self._error is None:
            future.set_result(self._outputs)
        else:
            future.set_exception(self._error)


class _Done(dist.Work):
    """What a blocking call returns. After None, the flight recorder would show it as unfinished."""

    def __init__(self) -> None:
        super().__init__()
        self._result_future: Future[Any] = Future()
        self._result_future.set_result(WorkResult.SUCCESS.value)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future_result(self) -> Future[Any]:
        return self._result_future


DONE = _Done()


class Batch(dist.Work):
    """The calls between start_coalescing() and end_coalescing()."""

    def __init__(self, works: list[Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.poll() for work in self._works)

    def result(self) -> list[Tensor]:
        return [tensor for work in self._works for tensor in work.result()]

    def get_future(self) -> Future[Any]:
        futures = [work.get_future() for work in self._works]
        return torch.futures.collect_all(futures).then(
            lambda _: [tensor for future in futures for tensor in future.wait()]
        )


def await_hook(group: Group) -> None:
    """Waits for `group.hooked` and its callbacks, unless this is one of those."""
    if not _thread.runs_callbacks and (work := group.hooked) is not None:
        work.join()
        group.hooked = None


def await_users_of(tensors: list[Described]) -> None:
    """The runtime refuses memory that an operation uses, until that has been seen to end.

    As in NCCL, an earlier collective goes first. A message may never come, and is not waited for.
    """
    for work in list(completer.unfinished.values()):
        if isinstance(work, Work) and share_memory(work.tensors, tensors):
            work.poll(math.inf if work.is_collective else 0)


def unfinished_in(group: Group) -> list[Work]:
    """Oldest first."""
    works = list(completer.unfinished.values())
    return [work for work in works if isinstance(work, Work) and work.group is group]
