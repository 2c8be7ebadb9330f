"""Backward passes that end on a thread of autograd's, as those on a GPU do."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import horovod.torch as hvd
from horovod.torch import _engine


class DeviceEngine(type(torch.autograd.Variable._execution_engine)):
    """Runs a pass on another thread. As before PyTorch 2.2, a callback's error loses its type."""

    def run_backward(self, *args, **kwargs):
        # The real engine's caller waits in C++, where no handler runs.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        with ThreadPoolExecutor(1) as device_thread:
            outcome = device_thread.submit(super().run_backward, *args, **kwargs)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
        if outcome.exception():
            raise SystemError("run_backward returned NULL without setting an exception")
        return outcome.result()


@pytest.fixture
def device_engine(monkeypatch):
    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", DeviceEngine())
    _engine.end_passes_on_the_calling_thread()


def wrapped(model):
    return hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1))


@pytest.mark.ranks("2")
def test_an_error_at_the_end_of_a_pass_keeps_its_type(device_engine):
    model = torch.nn.Linear(2 + hvd.rank(), 1, bias=False)
    optimizer = wrapped(model)
    with pytest.raises(hvd.HorovodMismatchError, match="shape"):
        model.weight.sum().backward()
    del optimizer


@pytest.mark.ranks("2")
def test_signal_handlers_run_while_the_end_of_a_pass_waits(device_engine):
    """Rank 1 starts its pass only once rank 0's handler has run."""
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = wrapped(model)
    loss = model.weight.sum() * hvd.rank()
    previous = signal.signal(signal.SIGUSR2, lambda *_: hvd.barrier())
    if hvd.rank() == 0:
        main = threading.get_ident()
        timer = threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGUSR2))
        loss.register_hook(lambda _: timer.start())
    else:
        hvd.barrier()
    loss.backward()
    signal.signal(signal.SIGUSR2, previous)
    assert model.weight.grad.tolist() == [[0.5, 0.5]]
    optimizer.step()
