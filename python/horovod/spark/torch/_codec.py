"""Pickles values that hold PyTorch's objects. Tensors come back on the CPU."""

from __future__ import annotations

import inspect
import io
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.optim import Optimizer

# TorchScript modules cannot be pickled. Newer versions of PyTorch have none.
_jit: Any = getattr(torch, "jit", None)


def save(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=cloudpickle)
    return buffer.getvalue()


def load(data: bytes) -> Any:
    knows_option = "weights_only" in inspect.signature(torch.load).parameters
    options: dict[str, Any] = {"weights_only": False} if knows_option else {}
    return torch.load(io.BytesIO(data), map_location="cpu", **options)


def pack(values: dict[str, Any]) -> bytes:
    """All in one pickle, so that the optimizer's parameters stay the model's."""
    values = dict(values)
    special: dict[str, Any] = {}
    if isinstance(values.get("model"), getattr(_jit, "ScriptModule", ())):
        buffer = io.BytesIO()
        _jit.save(values.pop("model"), buffer)
        special["script"] = buffer.getvalue()
    if isinstance(values.get("optimizer"), Optimizer):
        # An optimizer's own pickle drops the attributes that a subclass adds. `step` is a
        # scheduler's wrapper around the original.
        optimizer = values.pop("optimizer")
        attributes = {name: item for name, item in vars(optimizer).items() if name != "step"}
        special["optimizer"] = (type(optimizer), attributes)
    return save((values, special))


def unpack(data: bytes) -> dict[str, Any]:
    values, special = load(data)
    if "script" in special:
        values["model"] = _jit.load(io.BytesIO(special["script"]), map_location="cpu")
    if "optimizer" in special:
        kind, attributes = special["optimizer"]
        values["optimizer"] = kind.__new__(kind)
        values["optimizer"].__setstate__(attributes)
        if "script" in special:
            attach(values["optimizer"], values["model"])
    return dict(values)


def attach(optimizer: Optimizer, model: nn.Module) -> None:
    """Points an optimizer that was made for another model, as in a parameter grid, at this one."""
    ours = list(model.parameters())
    theirs = [param for group in optimizer.param_groups for param in group["params"]]
    strangers = {id(param) for param in theirs} - {id(param) for param in ours}
    if not strangers:
        return
    if len(strangers) < len(theirs) or len(optimizer.param_groups) > 1:
        raise ValueError("the optimizer has parameters that are not the model's")
    states = [optimizer.state.pop(param, None) for param in theirs]
    if [param.shape for param in theirs] == [param.shape for param in ours]:
        optimizer.state.update({param: state for param, state in zip(ours, states) if state})
    optimizer.param_groups[0]["params"] = ours
    optimizer.param_groups[0].pop("param_names", None)
