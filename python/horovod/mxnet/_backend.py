"""How the core reaches MXNet's arrays, and how its errors reach MXNet's users.

MXNet's engine does not know of our reads and writes. So describe() waits for the engine's work on
an array, and every operation ends before its function returns.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, MXNetError, check_call

from horovod.common import exceptions
from horovod.common._operation import CPU, DTYPE_CODES, Backend, Input, Output


def _address(array: Any) -> int:
    """Also turns oneDNN's blocked layouts into row-major order."""
    pointer = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(pointer)))
    return pointer.value or 0


def _module(like: Any) -> Any:
    return mx.np if isinstance(like, mx.np.ndarray) else mx.nd


class MXNetBackend(Backend[Any]):
    def describe(self, tensor: Any, name: str | None, in_place: bool) -> Input:
        subject = name or "the input"
        if not isinstance(tensor, mx.nd.NDArray):
            raise ValueError(f"{subject} must be an NDArray, not {type(tensor).__name__}")
        if isinstance(tensor, mx.nd.sparse.BaseSparseNDArray):
            raise ValueError(f"{subject} is sparse; convert it with tostype('default')")
        code = DTYPE_CODES.get(np.dtype(tensor.dtype).name)
        if code is None:
            raise ValueError(f"{subject} has the unsupported dtype {tensor.dtype}")
        if in_place and not tensor.writable:
            raise ValueError(f"{subject} must be writable to change in place")
        wait = _LIB.MXNDArrayWaitToWrite if in_place else _LIB.MXNDArrayWaitToRead
        check_call(wait(tensor.handle))
        device = tensor.ctx.device_id if tensor.ctx.device_type == "gpu" else CPU
        return tensor, _address(tensor), tensor.shape, code, device

    def allocate(self, like: Any, shape: tuple[int, ...]) -> Output:
        # In MXNet's classic semantics an extent of zero means "unknown".
        with mx.np_shape(True):
            array = _module(like).empty(shape, ctx=like.ctx, dtype=like.dtype)
            return array, _address(array), array.size * np.dtype(like.dtype).itemsize

    def write_back(self, tensor: Any, copy: Any) -> None:
        copy.copyto(tensor)

    def read_splits(self, splits: Any) -> Any:
        return splits.asnumpy().tolist() if isinstance(splits, mx.nd.NDArray) else splits

    def make_splits(self, rows: list[int], like: Any) -> Any:
        context = like.ctx if isinstance(like, mx.nd.NDArray) else mx.cpu()
        module = mx.np if mx.is_np_array() else _module(like)
        return module.array(rows, ctx=context, dtype="int32")

    def current_stream(self, device: int) -> int:
        """The legacy default stream. MXNet's own are blocking ones, so they wait for it."""
        return 0


backend = MXNetBackend()


class _InternalError(exceptions.HorovodInternalError, MXNetError):  # type: ignore[misc]
    pass


class _MismatchError(exceptions.HorovodMismatchError, MXNetError):  # type: ignore[misc]
    pass


class _ArgumentError(ValueError, MXNetError):  # type: ignore[misc]
    pass


@contextlib.contextmanager
def mxnet_errors() -> Iterator[None]:
    """Makes an operation's error an MXNetError too, which is what Horovod's scripts catch."""
    try:
        yield
    except MXNetError:
        raise
    except exceptions.HorovodMismatchError as error:
        raise _MismatchError(*error.args) from None
    except exceptions.HorovodInternalError as error:
        raise _InternalError(*error.args) from None
    except ValueError as error:
        raise _ArgumentError(*error.args) from None
