"""Lets PyTorch's CPU tensors play GPU tensors on the stand-in driver.

horovod/torch/_device.py is the seam. Behind it, FakeCuda gives tensors what matters of CUDA's
behaviour: PyTorch's operations run in the order of the current stream, and freed memory is reused
as soon as the caching allocator would dare to.
"""

import contextlib
import weakref

import numpy as np
import standin_cuda as cuda
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from horovod.torch import _device

# Operations that queue nothing on a GPU.
ALLOCATIONS = ("empty", "new_empty")
VIEWS = ("detach", "view", "alias", "lift_fresh")


class FakeCuda(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        cuda.use_device(device)
        self.stream = cuda.Stream()
        self.users = {}  # By address: the streams that record_use has named.
        self.memory = []
        _device.ordinal = lambda tensor: device
        _device.current_stream = lambda _: self.stream.handle
        _device.record_use = lambda t, _: self.users.get(t.data_ptr(), []).append(self.stream)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.__name__.startswith(ALLOCATIONS + VIEWS):
            self.stream.synchronize()
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.__name__.startswith(VIEWS):
            # The CPU's allocator knows nothing of streams, so it must not get its memory back.
            self.memory.append(result.untyped_storage())
        return result

    @contextlib.contextmanager
    def on(self, stream):
        previous, self.stream = self.stream, stream
        yield
        self.stream = previous

    def late_tensor(self, values):
        """Its values arrive in stream order, and garbage follows when the tensor is freed."""
        values = np.array(values, np.float32)
        memory = np.full_like(values, np.nan)
        self.memory.append(memory)
        address, owner = memory.ctypes.data, self.stream
        users = self.users[address] = []
        owner.write(address, values)

        def reuse():
            for stream in users:
                owner.wait_for(stream)
            owner.write(address, np.full_like(values, -999))

        view = memory.view()
        weakref.finalize(view, reuse).atexit = False
        return torch.from_numpy(view)
