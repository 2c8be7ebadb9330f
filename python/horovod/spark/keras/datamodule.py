"""The data module that KerasEstimator uses by default."""

from horovod.spark.common.datamodule import ParquetDataModule

__all__ = ["PetastormDataModule"]


class PetastormDataModule(ParquetDataModule):
    """Gives dicts of NumPy arrays by column. It has Horovod's name, but reads with PyArrow."""
