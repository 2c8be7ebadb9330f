"""The driver's end of ray_logger."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import ray
from ray.util.queue import Queue

from horovod.ray._job import on_node

Callback = Callable[[dict[str, Any]], object]


class _NullQueue:
    def put(self, _report: object) -> None:
        pass


class _End:
    pass


def _deliver(queue: Any, callbacks: Sequence[Callback]) -> None:
    with contextlib.suppress(ray.exceptions.RayError):
        while not isinstance(report := queue.get(), _End):
            for callback in callbacks:
                try:
                    callback(report)
                except Exception:
                    logging.getLogger(__name__).exception("a callback failed; the job goes on")


@contextlib.contextmanager
def reports_to(callbacks: Sequence[Callback] | None) -> Iterator[Any]:
    """Gives a queue for the workers. The block ends once all their reports are delivered."""
    if not callbacks:
        yield _NullQueue()
        return
    # Beside the driver, the one node that the job cannot outlive.
    here = on_node(ray.get_runtime_context().get_node_id())
    queue = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    thread = threading.Thread(target=_deliver, args=(queue, callbacks), daemon=True)
    thread.start()
    try:
        yield queue
    finally:
        with contextlib.suppress(ray.exceptions.RayError):
            queue.put(_End())
            thread.join()
            queue.shutdown(force=True)
