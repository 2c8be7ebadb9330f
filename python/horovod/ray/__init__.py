"""Runs a training function in Ray's actors."""

import importlib.util as _util

if _util.find_spec("ray") is None:
    raise ImportError("horovod.ray needs Ray: pip install 'hvdrun[ray]'")

from horovod.ray.elastic import ElasticRayExecutor
from horovod.ray.runner import RayExecutor
from horovod.ray.worker import BaseHorovodWorker

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor"]
