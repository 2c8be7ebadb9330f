"""The parts of PyTorch's autograd engine that gradient reduction needs, across its versions."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any, Callable

import torch

from horovod.torch._backend import uncompiled

# Before PyTorch 2.0 the inner pass of a reentrant checkpoint looks like a pass of its own.
SEES_NESTED_PASSES = hasattr(torch._C, "_current_autograd_node")
# From PyTorch 2.1.
HAS_ACCUMULATION_HOOKS = hasattr(torch.Tensor, "register_post_accumulate_grad_hook")

Hook = Callable[..., None]


def add_hooks(param: torch.Tensor, before: Hook | None, after: Hook) -> list[Any]:
    """Calls them around each accumulation into `param.grad`, even if it is unfrozen only later.

    Returns what must be kept for that, and passed to remove_hooks() to end it.
    """
    if not param.is_leaf or not (param.is_floating_point() or param.is_complex()):
        return []
    kept: list[Any] = []
    tensor: Any = param
    # A compiled function that calls backward() would have its hooks compiled too.
    before, after = before and uncompiled(before), uncompiled(after)
    frozen = not param.requires_grad
    param.requires_grad_(True)
    if before is not None:
        # Saving a model warns of any hook that lacks this mark.
        before.__torch_unserializable__ = True  # type: ignore[attr-defined]
        kept.append(tensor.register_hook(before))
    if HAS_ACCUMULATION_HOOKS:
        kept.append(tensor.register_post_accumulate_grad_hook(after))
    else:
        with torch.enable_grad():
            accumulator = tensor.expand_as(tensor).grad_fn.next_functions[0][0]
        kept += [accumulator, accumulator.register_hook(after)]
    param.requires_grad_(not frozen)
    return kept


def has_other_hooks(param: torch.Tensor) -> bool:
    """Whether the script also watches the accumulations into `param.grad`."""
    return len(getattr(param, "_post_accumulate_grad_hooks", None) or ()) > 1


def remove_hooks(kept: list[Any]) -> None:
    while kept:
        handle = kept.pop()
        if isinstance(handle, torch.utils.hooks.RemovableHandle):
            handle.remove()


def _queue(callback: Hook) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_in_pass() -> bool:
    """Whether this thread runs a part of a backward pass. Before PyTorch 2.0 it cannot tell."""
    return SEES_NESTED_PASSES and torch._C._current_autograd_node() is not None


class _Call:
    """One call of the engine, and what its thread is to do when the pass has ended."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.afterwards: list[Callable[[], None]] = []


_calls: list[_Call] = []


def end_passes_on_the_calling_thread() -> None:
    """A pass on a GPU ends on a thread of the engine's, which is no place to wait for other ranks.

    Signal handlers cannot run meanwhile, and before PyTorch 2.2 an exception loses its type there.
    """
    variable: Any = torch.autograd.Variable
    base: Any = type(variable._execution_engine)
    if base.__module__ == __name__:
        return

    @uncompiled
    def run_backward(engine: Any, *args: Any, **kwargs: Any) -> Any:
        call = _Call()
        _calls.append(call)
        try:
            result = base.run_backward(engine, *args, **kwargs)
        finally:
            _calls.remove(call)
        for finish in call.afterwards:
            finish()
        return result

    members = {"run_backward": run_backward, "__module__": __name__}
    variable._execution_engine = type(base.__name__, (base,), members)()


class _Ending(threading.local):
    def __init__(self) -> None:
        self.passes: list[EndOfPass] = []


_ending = _Ending()


class EndOfPass:
    """Made during a backward pass, to call `finish([watcher, ...])` just before it returns.

    One call covers all the watchers of that pass. Only the pass holds this object, so a weak
    reference to it dies when the pass raises instead.
    """

    def __init__(self, watcher: Any, finish: Callable[[list[Any]], None]) -> None:
        self._watcher = watcher
        self._finish = finish
        self._hooks: list[Any] = []
        _queue(self._reached_end)

    @uncompiled
    def _reached_end(self) -> None:
        # A node that is still running has started this pass, as a reentrant checkpoint does.
        outer: Any = torch._C._current_autograd_node() if SEES_NESTED_PASSES else None
        later = [node for node, _ in outer.next_functions if node is not None] if outer else []
        if later:
            self._hooks = [node.register_hook(self._resumed_outer_pass) for node in later]
        else:
            _ending.passes.append(self)
            _queue(self._finish_all)  # Runs after the other watchers' callbacks, on this thread.

    @uncompiled
    def _resumed_outer_pass(self, *_: Any) -> None:
        if self._hooks:
            remove_hooks(self._hooks)
            _queue(self._reached_end)

    @uncompiled
    def _finish_all(self) -> None:
        passes, _ending.passes = _ending.passes, []
        if not passes:
            return
        # With several calls under way, nothing says which of them this pass belongs to.
        calls = _calls.copy()
        if len(calls) == 1 and calls[0].thread != threading.get_ident():
            calls[0].afterwards.append(partial(self._finish_passes, passes))
        else:
            self._finish_passes(passes)

    def _finish_passes(self, passes: list[EndOfPass]) -> None:
        self._finish([each._watcher for each in passes])
