"""Lets PyTorch's CPU tensors play GPU tensors on the stand-in driver.

horovod/torch/_device.py is the seam. Behind it, FakeCuda gives tensors what matters of CUDA's
behaviour: PyTorch's operations run in the order of the current stream, and freed memory is reused
as soon as the caching allocator would dare to.
"""

import contextlib
import functools
import weakref

import numpy as np
import standin_cuda as cuda
import torch
from fused_batch_norm import KERNELS
from torch.utils._python_dispatch import TorchDispatchMode

from horovod.torch import _device, _param_info

# Operations that queue nothing on a GPU.
ALLOCATIONS = ("empty", "new_empty")
VIEWS = ("detach", "view", "alias", "lift_fresh")


class Download:
    def __init__(self, gpu, tensor):
        self.stream, self.copy = gpu.stream, np.zeros(tensor.shape, np.int64)
        self.tensor, self.has_arrived = tensor, lambda: self.arrived[0] == 1
        self.arrived, self.one = np.zeros(1, np.int64), np.ones(1, np.int64)
        self.stream.copy(self.copy.ctypes.data, tensor.data_ptr(), self.copy.nbytes)
        self.stream.copy(self.arrived.ctypes.data, self.one.ctypes.data, 8)
        gpu.memory += [self.copy, self.arrived, self.one]

    def values(self):
        if not self.has_arrived():
            self.stream.synchronize()
        return self.copy.tolist()


class FakeCuda(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        cuda.use_device(device)
        self.stream = cuda.Stream()
        self.users = {}  # By address: the streams that record_use has named.
        self.memory = []
        self.kept_storages = set()
        users = torch._C._storage_Use_Count
        _param_info._storage_users = lambda storage: (
            users(storage) - (storage in self.kept_storages)
        )
        _device.ordinal = lambda tensor: device
        _device.current_stream = lambda _: self.stream.handle
        _device.record_use = lambda t, _: self.users.get(t.data_ptr(), []).append(self.stream)
        _device.keep_stream = lambda _: functools.partial(self.on, self.stream)
        _device.Download = functools.partial(Download, self)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.__name__.startswith(ALLOCATIONS + VIEWS):
            self.stream.synchronize()
        result = KERNELS.get(function, function)(*args, **(kwargs or {}))
        if function.__name__.startswith("_foreach") and function._schema.is_mutable:
            torch.autograd.graph.increment_version(args[0])  # CUDA's kernels do that themselves.
        if isinstance(result, torch.Tensor) and not function.__name__.startswith(VIEWS):
            # The CPU's allocator knows nothing of streams, so it must not get its memory back.
            self.memory.append(result.untyped_storage())
            self.kept_storages.add(torch._C._storage_address(result))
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
