"""Gives all ranks one rank's model or optimizer state."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from horovod.common._objects import broadcast_object
from horovod.jax._collectives import broadcast


def broadcast_parameters(params: Any, root_rank: int = 0) -> Any:
    """Returns the pytree of `root_rank`. JAX arrays are immutable, so keep the result.

    Unlike broadcast() it keeps each leaf's type: NumPy arrays, Python numbers and strings come back
    as such, and functions stay as they are.

    It works only eagerly.
    """
    leaves, structure = jax.tree_util.tree_flatten(params)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise ValueError("broadcast_parameters() cannot be traced; use broadcast() under jit")
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    others = {i: leaf for i, leaf in enumerate(leaves) if i not in arrays and not callable(leaf)}
    # Nothing is skipped when empty, and the layout is sent, so that trees that differ give an error
    # on all ranks instead of a stall.
    layout = np.array([len(arrays), len(others)])
    broadcast(np.zeros((0, *layout), np.int8), root_rank, "parameters.layout")
    found = {
        **broadcast(arrays, root_rank, "parameters"),
        **broadcast_object(others, root_rank, "parameters.others"),
    }
    leaves = [found.get(i, leaf) for i, leaf in enumerate(leaves)]
    return jax.tree_util.tree_unflatten(structure, leaves)
