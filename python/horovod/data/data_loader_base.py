"""A data loader's interface, and a mixin that runs one ahead on a thread."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple


class BaseDataLoader:
    """Subclasses supply __len__() and the generator _iterate(), which yields one epoch.

    They may also override `_process_batch(batch)`.
    """

    def __len__(self) -> int:
        raise NotImplementedError

    def _iterate(self) -> Iterator[Any]:
        raise NotImplementedError

    def _process_batch(self, batch: Any) -> Any:
        """Runs on the consumer's thread, for each batch."""
        return batch

    def __iter__(self) -> Iterator[Any]:
        for batch in self._iterate():
            yield self._process_batch(batch)


class _Failure(NamedTuple):
    error: BaseException


class _Prefetcher:
    """A thread that puts epoch after epoch in a queue. None or a _Failure ends each."""

    def __init__(self, iterate: Callable[[], Iterator[Any]], capacity: int) -> None:
        self.batches: queue.Queue[Any] = queue.Queue(capacity)
        self.closing = threading.Event()
        self._iterate = iterate
        self._thread = threading.Thread(target=self._run, name="horovod-data-loader", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self.closing.is_set():
            try:
                for batch in self._iterate():
                    self.batches.put(batch)
                    if self.closing.is_set():
                        return
            except BaseException as error:
                self.batches.put(_Failure(error))
            else:
                self.batches.put(None)

    def close(self) -> None:
        self.closing.set()
        while True:
            running = self._thread.is_alive()
            with self.batches.mutex:
                self.batches.queue.clear()
                self.batches.not_full.notify_all()
            if not running:
                break
            self._thread.join(0.01)
        self.batches.put(None)  # For a consumer that is waiting on another thread.


class AsyncDataLoaderMixin:
    """Loads batches ahead on a thread. It goes before the loader among a class's bases.

    The thread keeps up to `async_loader_queue_size` batches, across epochs.
    """

    _iterate: Callable[[], Iterator[Any]]
    _process_batch: Callable[[Any], Any]

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        self._prefetcher: _Prefetcher | None = None
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        if self.async_loader_queue_size <= 0:
            yield from map(self._process_batch, self._iterate())
            return
        if self._prefetcher is None:
            self._debug(f"loading up to {self.async_loader_queue_size} batches ahead")
            self._prefetcher = _Prefetcher(self._iterate, self.async_loader_queue_size)
        prefetcher = self._prefetcher
        while not prefetcher.closing.is_set() and (batch := prefetcher.batches.get()) is not None:
            if isinstance(batch, _Failure):
                raise batch.error
            yield self._process_batch(batch)
        self._debug("end of the epoch")

    def close_async_loader(self) -> None:
        """Drops the batches loaded ahead and ends the thread. A later loop starts a new epoch."""
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            prefetcher.close()
            self._debug("closed")

    def _debug(self, message: str) -> None:
        if self.debug_data_loader:
            print(f"{type(self).__name__}: {message}")
