"""Takes columns to a PyTorch model, alike in training and in prediction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from horovod.spark.common._columns import Array, fitted_shape
from horovod.spark.common._model import Predictor
from horovod.spark.torch import _codec


def tensors(batch: Mapping[str, Array]) -> dict[str, Any]:
    """Leaves what is not numbers, such as text, as it is."""
    return {
        name: torch.from_numpy(values) if values.dtype.kind in "biuf" else values
        for name, values in batch.items()
    }


def tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, np.ndarray):
        if values.dtype.kind not in "biuf":
            raise ValueError(f"column {name!r} does not hold numbers")
        values = np.require(values, requirements="W")
    return torch.as_tensor(values)


def reshaped(name: str, values: Tensor, shape: Sequence[int], source: str) -> Tensor:
    return values.reshape(fitted_shape(name, values[0].numel(), shape, source))


class Inputs:
    """Makes a model's arguments from a batch of each feature."""

    def __init__(
        self,
        model: nn.Module,
        names: list[str],
        shapes: list[list[int]] | None,
        device: torch.device,
    ) -> None:
        self._names, self._shapes, self._device = names, shapes, device
        double = any(param.dtype == torch.float64 for param in model.parameters())
        self.dtype = torch.float64 if double else torch.float32

    def __call__(self, features: Sequence[Any]) -> list[Tensor]:
        inputs = []
        for i, (name, feature) in enumerate(zip(self._names, features)):
            values = tensor(name, feature).to(self._device, self.dtype)
            if self._shapes:
                values = reshaped(name, values, self._shapes[i], "input_shapes")
            inputs.append(values if self._shapes or values.dim() > 1 else values[:, None])
        return inputs


def as_list(outputs: Any) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]


def predictor(packed: bytes) -> Predictor:
    values = _codec.unpack(packed)
    model = values["model"].eval()
    inputs = Inputs(model, values["feature_columns"], values["input_shapes"], torch.device("cpu"))

    def predict(features: Sequence[Array]) -> list[Array]:
        with torch.no_grad():
            return [out.detach().double().numpy() for out in as_list(model(*inputs(features)))]

    return predict
