import threading

import pytest

from horovod.data import AsyncDataLoaderMixin, BaseDataLoader


class Counting(BaseDataLoader):
    def __init__(self, batches):
        self.batches, self.threads = batches, set()

    def __len__(self):
        return len(self.batches)

    def _iterate(self):
        self.threads.add(threading.current_thread())
        for batch in self.batches:
            if isinstance(batch, Exception):
                raise batch
            yield batch

    def _process_batch(self, batch):
        return batch * 10


class Ahead(AsyncDataLoaderMixin, Counting):
    pass


def test_the_base_class_processes_each_batch():
    assert list(Counting([1, 2])) == [10, 20]


@pytest.mark.parametrize("queue_size", [0, 1, 64])
@pytest.mark.parametrize("batches", [[], [0, 1, 2]])
def test_each_loop_gets_one_epoch(queue_size, batches):
    loader = Ahead(async_loader_queue_size=queue_size, batches=batches)
    assert [list(loader) for _ in range(3)] == [[batch * 10 for batch in batches]] * 3
    loader.close_async_loader()
    [thread] = loader.threads
    assert (thread is threading.current_thread()) == thread.is_alive() == (queue_size == 0)


def test_the_threads_exception_reaches_the_loop():
    loader = Ahead(batches=[1, OSError("bad disk")])
    for _ in range(2):
        epoch = iter(loader)
        assert next(epoch) == 10
        with pytest.raises(OSError, match="bad disk"):
            next(epoch)
    loader.close_async_loader()


def test_closing_in_the_middle_of_an_epoch():
    loader = Ahead(1, False, range(100))
    loader.close_async_loader()
    epoch = iter(loader)
    assert next(epoch) == 0
    loader.close_async_loader()
    assert list(epoch) == []
    assert len(list(loader)) == 100
    loader.close_async_loader()
