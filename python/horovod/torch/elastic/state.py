"""The state of a PyTorch training loop."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Callable

import torch

from horovod.common import _basics
from horovod.common.elastic import ObjectState, _in_place
from horovod.torch.elastic._handlers import (
    ModelStateHandler,
    OptimizerStateHandler,
    ParameterHandler,
    SamplerStateHandler,
    StateDictHandler,
    StateHandler,
    copy_of,
)
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.functions import broadcast_object

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]

_Registry = list[tuple[type, Callable[[Any], StateHandler]]]

_registry: _Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> _Registry:
    """Pairs of a type and its handler class. A value gets the handler of its first match."""
    return _registry


def set_handler_registry(registry: _Registry) -> None:
    """Replaces the registry for the values that states are given from now on."""
    global _registry
    _registry = registry


def _registered(value: Any) -> StateHandler | None:
    return next((handler(value) for kind, handler in _registry if isinstance(value, kind)), None)


def _handler(value: Any) -> StateHandler | None:
    if (handler := _registered(value)) is not None:
        return handler
    is_trained = isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf
    if is_trained or isinstance(value, torch.nn.Parameter):
        return ParameterHandler(value)
    has_state = all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))
    return StateDictHandler(value) if has_state else None


_in_place.finders.append(_handler)


class TorchState(ObjectState):
    """Holds a model, an optimizer and any other values, each as the attribute of its keyword.

    Models, optimizers, samplers, parameters and anything else with state_dict() and
    load_state_dict(), such as schedulers and a `GradScaler`, are restored in place, also at any
    depth in lists, dicts and other objects. All else must be picklable and is replaced by copies,
    so read it through the state. Its methods are those of [`State`](horovod.md#state).

    For a type of your own, derive from `StateHandler` in `horovod.torch.elastic.state`, and add the
    pair of type and handler to the registry.
    """

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        self._handlers: dict[str, StateHandler] = {}
        others = {}
        for name, value in {"model": model, "optimizer": optimizer, **kwargs}.items():
            if (handler := _handler(value)) is None:
                others[name] = value
            else:
                self._handlers[name] = handler
                vars(self)[name] = value
        super().__init__(broadcast_object, _basics.rank, **others)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            self._handlers[name].set_value(value)
        elif name in vars(self).get("_saved_state", ()) and (handler := _registered(value)):
            # A model that takes the place of None is saved at once, like one that replaces another.
            self._handlers[name] = handler
            del self._saved_state[name]
        object.__setattr__(self, name, value)

    def sync(self) -> None:
        for handler in self._optimizers():
            handler._fetch_from_members()
        super().sync()
        if not self._in_recovery:
            self._save_verified()

    def _own_handlers(self) -> dict[str, StateHandler]:
        return self._handlers

    def _optimizers(self) -> list[OptimizerStateHandler]:
        handlers = (handler for _, handler in sorted(self._all_handlers().items()))
        return [handler for handler in handlers if isinstance(handler, OptimizerStateHandler)]

    def _reset_handlers(self, handlers: Collection[_in_place.Handler]) -> None:
        accumulations = [
            (handler, handler._accumulation())
            for handler in handlers
            if isinstance(handler, OptimizerStateHandler)
        ]
        super()._reset_handlers(handlers)
        for handler, accumulation in accumulations:
            handler._resume(accumulation)

    def _broadcast(self, values: dict[str, Any]) -> dict[str, Any]:
        """A pickled tensor would arrive on the GPU that has the number of rank 0's."""
        on_gpu = {
            k: v.detach().cpu() for k, v in values.items() if torch.is_tensor(v) and v.is_cuda
        }
        others = {name: value for name, value in values.items() if name not in on_gpu}
        others, on_gpu = self._bcast_object((others, on_gpu))
        return {**others, **{name: tensor.cuda() for name, tensor in on_gpu.items()}}

    def _copy(self, value: Any, replacements: dict[int, Any]) -> Any:
        return copy_of(value, replacements)
