"""Elastic training with PyTorch."""

from __future__ import annotations

from horovod.common import _job
from horovod.common._exports import F as _F
from horovod.common.elastic._loop import run_fn as _run_fn
from horovod.torch import _device, _edits
from horovod.torch.elastic import sampler, state
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "TorchState", "run", "sampler", "state"]


def _wait_for_gpus() -> bool:
    uses_gpus = _device.wait_for_gpus()
    _edits.check_all()
    return uses_gpus


_job.gpu_waits.append(_wait_for_gpus)


def run(func: _F) -> _F:
    """Decorates `func(state, ...)` so that it starts again after a failure or a change of hosts.

    Each time, all ranks have the same state: that of the last commit after a failure, and the
    current one otherwise.
    """
    return _run_fn(func)
