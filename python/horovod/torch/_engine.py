"""The parts of PyTorch's autograd engine that gradient reduction needs, across its versions."""

from __future__ import annotations

import threading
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


class _Ending(threading.local):
    def __init__(self) -> None:
        self.watchers: list[Any] = []


_ending = _Ending()


class EndOfPass:
    """Made during a backward pass, to call `finish([watcher, ...])` just before it returns.

    One call covers all the watchers of that pass. Only the engine holds this object, so a weak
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
            _ending.watchers.append(self._watcher)
            _queue(self._finish_all)  # Runs after the other watchers' callbacks, on this thread.

    @uncompiled
    def _resumed_outer_pass(self, *_: Any) -> None:
        if self._hooks:
            remove_hooks(self._hooks)
            _queue(self._reached_end)

    @uncompiled
    def _finish_all(self) -> None:
        watchers, _ending.watchers = _ending.watchers, []
        if watchers:
            self._finish(watchers)
