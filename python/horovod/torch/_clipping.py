"""Has PyTorch's clipping functions see reduced gradients, also where backward() left them local.

That happens after an accumulation that was cut short, on a rank that had no batch, and to the older
of two optimizers that share a parameter. Clipping does not commute with the average.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from horovod.torch._wrapping import replace_everywhere

_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


def _wrap(plain: Callable[..., Any], reduce: Callable[[Sequence[Tensor]], None]) -> None:
    @functools.wraps(plain)
    def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_compiling():
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            reduce(parameters)
        return plain(parameters, *args, **kwargs)

    replace_everywhere(plain, clip)


@functools.cache
def reduce_before_clipping(reduce: Callable[[Sequence[Tensor]], None]) -> None:
    for plain in (torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_):
        _wrap(plain, reduce)
