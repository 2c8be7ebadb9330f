"""The data module that TorchEstimator uses by default."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from horovod.spark.common.datamodule import ParquetDataModule
from horovod.spark.torch._tensors import tensors

__all__ = ["PetastormDataModule"]


class PetastormDataModule(ParquetDataModule):
    """Gives dicts of tensors by column. It has Horovod's name, but reads with PyArrow."""

    def train_data(self) -> Iterable[Any]:
        return map(tensors, super().train_data())

    def val_data(self) -> Iterable[Any]:
        return map(tensors, super().val_data())
