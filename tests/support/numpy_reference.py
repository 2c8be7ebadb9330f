"""What the reductions must give, computed by NumPy from all ranks' inputs."""

import functools

import numpy as np

import horovod.numpy as hvd


def adasum(inputs):
    """Combines neighbours, level by level. One without a partner moves up as it is."""

    def pair(a, b):
        dot = np.vdot(a, b)
        return sum((1 - dot / (2 * np.vdot(x, x)) if x.any() else 1) * x for x in (a, b))

    level = [np.asarray(x, np.float64) for x in inputs]
    while len(level) > 1:
        level = [functools.reduce(pair, level[i : i + 2]) for i in range(0, len(level), 2)]
    return level[0]


def _truncated(values, factor):
    return values if factor == 1 else np.trunc(values * factor).astype(values.dtype)


def reduce(inputs, op, prescale=1, postscale=1):
    stack, dtype = np.stack(inputs), inputs[0].dtype
    if dtype.kind in "fc":
        stack = stack.astype(np.promote_types(dtype, np.float64)) * prescale
        if op == hvd.Adasum:
            return adasum(stack) * postscale
    else:
        stack = _truncated(stack, prescale)
    if op == hvd.Average and dtype.kind in "iu":
        total = stack.astype(object).sum(0, keepdims=True)  # Python's integers are exact.
        result = (np.sign(total) * (abs(total) // len(inputs))).astype(dtype)[0]
    elif op == hvd.Average:
        result = stack.mean(0)
    else:
        ufuncs = {
            hvd.Sum: np.add,
            hvd.Min: np.minimum,
            hvd.Max: np.maximum,
            hvd.Product: np.multiply,
        }
        result = ufuncs[op].reduce(stack, dtype=stack.dtype)
    return result * postscale if dtype.kind in "fc" else _truncated(result, postscale)
