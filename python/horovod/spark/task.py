"""What a worker can learn about the Spark task that it occupies."""

from __future__ import annotations

import json
import os

from horovod.spark._task_environment import GPUS

__all__ = ["get_available_devices"]


def get_available_devices() -> list[str]:
    """The addresses of the `gpu` resources that Spark gave this worker's task, or `[]`."""
    return list(json.loads(os.environ.get(GPUS, "[]")))
