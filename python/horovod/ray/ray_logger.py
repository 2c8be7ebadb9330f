"""Carries an elastic worker's reports to the callbacks on the driver."""

from __future__ import annotations

import logging
from typing import Any

__all__ = ["configure", "log"]

_queue: Any = None
_warned = False


def configure(queue: Any) -> None:
    """Makes log() put its reports in `queue`."""
    global _queue
    _queue = queue


def log(info_dict: dict[str, Any]) -> None:
    """Has each of the driver's `callbacks` called with `info_dict`.

    They run on a thread of the driver. A callback's exception is logged, and the job goes on.
    Static jobs ignore `callbacks`.
    """
    global _warned
    if _queue is not None:
        _queue.put(info_dict)
    elif not _warned:
        _warned = True
        logging.getLogger(__name__).warning(
            "ray_logger.log() does nothing here: only the workers of an elastic executor report"
        )
