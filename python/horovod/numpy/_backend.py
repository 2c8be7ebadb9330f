"""How the core reaches NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from horovod.common._operation import CPU, DTYPE_CODES, Backend, Input, Output


class _Codes(dict[Any, Any]):
    """Looks dtypes up by name, which is slow, but also finds the bfloat16 of ml_dtypes."""

    def __missing__(self, dtype: Any) -> int | None:
        code = self[dtype] = DTYPE_CODES.get(dtype.name)
        return code


_CODES = _Codes()


class NumpyBackend(Backend[Any]):
    def describe(self, tensor: Any, name: str | None, in_place: bool) -> Input:
        if in_place and not (isinstance(tensor, np.ndarray) and tensor.flags.writeable):
            raise ValueError(f"{name or 'the input'} must be a writeable array to change in place")
        array = np.asarray(tensor)
        code = _CODES[array.dtype]
        if code is None:
            raise ValueError(f"{name or 'the array'} has the unsupported dtype {array.dtype}")
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return array, array.ctypes.data, array.shape, code, CPU

    def allocate(self, like: Any, shape: tuple[int, ...]) -> Output:
        array = np.empty(shape, like.dtype)
        return array, array.ctypes.data, array.nbytes

    def write_back(self, tensor: Any, copy: Any) -> None:
        np.copyto(tensor, copy)

    def read_splits(self, splits: Any) -> Any:
        return splits.tolist() if isinstance(splits, np.ndarray) else splits

    def make_splits(self, rows: list[int], like: Any) -> Any:
        return np.array(rows, np.int32)


backend = NumpyBackend()
