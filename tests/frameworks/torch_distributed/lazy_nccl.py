"""Makes Gloo's calls act as NCCL's first ones do: they spin, and no recorder has them."""

import ctypes
import functools

import torch
import torch.distributed as dist

_LIBC = ctypes.CDLL(None)
_lock = ctypes.c_int()


def _spinning(arguments):
    """A native function, which has no frame of its own and releases the GIL."""
    _LIBC.pthread_spin_init(ctypes.byref(_lock), 0)
    _LIBC.pthread_spin_lock(ctypes.byref(_lock))
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[ctypes.py_object] * arguments)
    return functools.partial(signature(("pthread_spin_lock", _LIBC)), ctypes.addressof(_lock))


def add_recorder():
    torch._C._distributed_c10d._dump_nccl_trace_json = lambda *_: b'{"pg_config": {}}'
    torch.cuda.is_initialized = lambda: True


def never_connect():
    dist.ProcessGroup.allreduce = staticmethod(_spinning(2))
    dist.ProcessGroup.recv = staticmethod(_spinning(3))


def never_connect_operators():
    """The operator has a second frame of PyTorch's, as when it is dispatched again."""
    redispatch = compile("lambda *arguments, **_: spin(*arguments)", torch._ops.__file__, "eval")
    torch.ops._c10d_functional.all_reduce._op = eval(redispatch, {"spin": _spinning(3)})
