"""A worker's view of the stand-in driver: memory, streams, faults and counters."""

import ctypes
import functools
import os

import numpy as np

driver = ctypes.CDLL("libcuda.so.1")
libc = ctypes.CDLL(None)
_pointer = ctypes.c_void_p


def cu(name, *arguments):
    """Calls the driver. Integers go as 64 bits, which suits every parameter."""
    words = [ctypes.c_int64(a) if isinstance(a, int) else a for a in arguments]
    result = getattr(driver, name)(*words)
    assert result == 0, f"{name} returned {result}"


def make(name, *arguments):
    """Calls a function that returns a handle through its first parameter."""
    handle = _pointer()
    cu(name, ctypes.byref(handle), *arguments)
    return handle.value or 0


def use_device(ordinal):
    """Makes it current on this thread."""
    cu("cuInit", 0)
    cu("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", ordinal))


def set_faults(*names):
    driver.standin_set_faults(",".join(names).encode())


def counter(name):
    nccl = ctypes.CDLL(os.environ.get("HVDRUN_NCCL_LIBRARY", "libnccl.so.2"))
    # A library's handle also finds the symbols of the driver that it links.
    function = getattr(nccl, f"standin_{name}")
    function.restype = ctypes.c_size_t
    return function()


class Stream:
    def __init__(self):
        self.handle = make("cuStreamCreateWithPriority", 1, 0)

    def hold(self):
        """Stops the stream at this point, until the returned function is called."""
        semaphore = make("cuMemHostAlloc", 64, 0)
        libc.sem_init(_pointer(semaphore), 0, 0)
        cu("cuLaunchHostFunc", self.handle, libc.sem_wait, semaphore)
        return functools.partial(libc.sem_post, _pointer(semaphore))

    def delay(self, seconds):
        cu("cuLaunchHostFunc", self.handle, libc.usleep, int(seconds * 1e6))

    def wait_for(self, other):
        event = make("cuEventCreate", 2)
        cu("cuEventRecord", event, other.handle)
        cu("cuStreamWaitEvent", self.handle, event, 0)
        cu("cuEventDestroy_v2", event)

    def synchronize(self):
        cu("cuStreamSynchronize", self.handle)

    def copy(self, to, source, size):
        cu("cuMemcpyAsync", to, source, size, self.handle)

    def write(self, address, array):
        """Queues a copy of `array` to the device, without waiting."""
        if array.nbytes:
            pinned = make("cuMemHostAlloc", array.nbytes, 0)
            ctypes.memmove(pinned, array.tobytes(), array.nbytes)
            self.copy(address, pinned, array.nbytes)

    def read(self, address, shape, dtype):
        """What is at `address` when the stream has done all that is queued now."""
        array = np.empty(shape, dtype)
        self.copy(array.ctypes.data, address, array.nbytes)
        return array


def allocate(size):
    """Like a framework's empty tensor, 0 bytes have no address."""
    return make("cuMemAlloc_v2", size) if size else 0
