"""Gives newcomers the state for reset callbacks that they run before the sync.

The survivors are then in the middle of a collective, perhaps in a framework's step, where sync()
is not safe. So rank 0 only reads, and the other survivors do nothing.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

import cloudpickle

from horovod.common import _basics, _objects
from horovod.common.elastic._state import ObjectState, State


def show(state: State, is_newcomer: bool) -> None:
    """All ranks call this."""
    if not isinstance(state, ObjectState):
        return
    own = _dumps(_read(state)) if _basics.rank() == 0 else None
    pickled = _objects.broadcast_object(own, 0, "elastic.preview")
    if not is_newcomer:
        return
    values, dictionaries, arrays = pickle.loads(pickled)
    state._assign(values)
    for path, each in _stateful(state).items():
        if path in dictionaries:
            each.load_state_dict(dictionaries[path])
    for name, handler in _of_variables(state).items():
        handler.load_arrays(arrays[name])


def _read(state: ObjectState) -> tuple[dict[str, Any], dict[str, Any], Any]:
    saved = state._saved_state
    values = {name: each for name, each in saved.items() if not state._find_nested({name: each})}
    dictionaries = {path: each.state_dict() for path, each in _stateful(state).items()}
    arrays = {name: handler.saved_arrays() for name, handler in _of_variables(state).items()}
    return values, dictionaries, arrays


def _of_variables(state: ObjectState) -> dict[str, Any]:
    """The handlers of a state that holds a framework's variables."""
    return {name: h for name, h in state._own_handlers().items() if hasattr(h, "saved_arrays")}


def _stateful(state: ObjectState) -> dict[str, Any]:
    """Optimizers are left out, because one may be in the middle of its step."""
    return {
        path: handler.value
        for path, handler in state._all_handlers().items()
        if hasattr(handler.value, "load_state_dict") and not hasattr(handler.value, "param_groups")
    }


def _to_own_gpu(tensor: Any) -> Any:
    return tensor.cuda()


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """A PyTorch tensor would arrive on the GPU that has the number of rank 0's."""
        if hasattr(type(value), "is_cuda") and hasattr(value, "detach") and value.is_cuda:
            return _to_own_gpu, (value.detach().cpu(),)
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()
