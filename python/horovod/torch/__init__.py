"""Horovod's API for PyTorch."""

from horovod.common._basics import *  # noqa: F403
from horovod.torch import elastic
from horovod.torch.compression import Compression
from horovod.torch.functions import *  # noqa: F403
from horovod.torch.functions import __all__ as _functions
from horovod.torch.mpi_ops import *  # noqa: F403
from horovod.torch.mpi_ops import __all__ as _operations
from horovod.torch.optimizer import DistributedOptimizer
from horovod.torch.sync_batch_norm import SyncBatchNorm

__all__ = ["Compression", "DistributedOptimizer", "SyncBatchNorm", "elastic"]
__all__ += _functions
__all__ += _operations
