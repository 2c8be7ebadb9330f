"""Lets a program that was written for CUDA run unchanged on the stand-ins.

This adds to FakeCuda the parts of torch.cuda that the example and gpu-check call. Their device
"cuda:N" becomes "cpu:N", and from set_device() on every tensor plays a GPU tensor.
"""

import atexit
import os
import sys
import warnings

import standin_cuda as cuda
import torch
import torch.distributed as dist
from fake_cuda import FakeCuda
from torch.overrides import TorchFunctionMode

from horovod.torch import _device


class CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device and args[0] == "cuda":
            args = ("cpu", *args[1:])
        return function(*args, **(kwargs or {}))


class Gpu(FakeCuda):
    """FakeCuda runs each of PyTorch's operations on the host, which therefore waits for the stream.

    A program must not see those waits. So a sleeping kernel counts as running until the program
    itself has waited for the device, as it does to read a value.
    """

    def __init__(self, device):
        super().__init__(device)
        self.is_sleeping = self.warns = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            self.read()
        return super().__torch_dispatch__(function, types, args, kwargs)

    def read(self):
        self.stream.synchronize()
        self.is_sleeping = False
        if self.warns:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def sleep(self, cycles):
        self.is_sleeping = True
        self.stream.delay(cycles / 2e9)

    def wait(self, device=None):
        cuda.cu("cuCtxSynchronize")
        self.is_sleeping = False
        return True


def use_gpu(ordinal):
    gpu = Gpu(ordinal).__enter__()

    class Stream(cuda.Stream):
        def query(self):
            return not gpu.is_sleeping

    class Event:
        def record(self):
            self.follows_sleep = gpu.is_sleeping

        def query(self):
            return not (self.follows_sleep and gpu.is_sleeping)

    def tolist(tensor):
        gpu.read()
        return torch._C.TensorBase.tolist(tensor)

    torch.Tensor.tolist = tolist
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        stream=gpu.on,
        synchronize=gpu.wait,
        _sleep=gpu.sleep,
        set_sync_debug_mode=lambda mode: setattr(gpu, "warns", mode == "warn"),
        max_memory_allocated=lambda: sum(
            block.nbytes() for block in gpu.memory if isinstance(block, torch.UntypedStorage)
        ),
    )
    _device.wait_for_gpus = gpu.wait
    atexit.register(lambda: print(f"NCCL calls: {cuda.counter('nccl_calls')}", file=sys.stderr))


def install():
    renaming = CudaMeansCpu().__enter__()

    def set_device(device):
        renaming.__exit__(None, None, None)  # It slows every call, and the program has its device.
        use_gpu(device.index)

    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: int(os.environ["STANDIN_GPUS"]),
        get_device_name=lambda index: f"Stand-in GPU {index}",
        is_current_stream_capturing=lambda: False,
        set_device=set_device,
    )
    # PyTorch's optimizers would ask its own CUDA runtime about the current stream.
    torch.accelerator.current_accelerator = lambda check_available=False: None
    # PyTorch's own users of NCCL cannot run on the stand-ins.
    init_process_group = dist.init_process_group
    dist.init_process_group = lambda _, *args, **kwargs: init_process_group("gloo", *args, **kwargs)
    torch.nn.SyncBatchNorm.forward = torch.nn.BatchNorm2d.forward
    torch.nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None
