"""Orders the buckets of an allreduce by how early the program can have them.

A pytree's order says little about that, since JAX sorts a dict by its keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax.interpreters import mlir


def _depths(block: Any) -> dict[Any, int]:
    """For each value that the block computes, the longest chain of operations that leads to it."""
    depths: dict[Any, int] = {}
    for operation in block.operations:
        depth = 1 + max((depths.get(operand, 0) for operand in operation.operands), default=0)
        depths.update(dict.fromkeys(operation.results, depth))
    return depths


def earliest_first(buckets: Sequence[range], operands: Sequence[Any]) -> list[int]:
    """Positions in `buckets`, whose indices are into `operands`, of the block that is being built.

    The gradient of a layer ends a longer chain than that of the layer after it.
    """
    depths = _depths(mlir.ir.InsertionPoint.current.block)
    ready = [max(depths.get(operands[index], 0) for index in bucket) for bucket in buckets]
    return sorted(range(len(buckets)), key=ready.__getitem__)
