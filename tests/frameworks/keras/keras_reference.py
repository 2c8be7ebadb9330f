"""A linear model for the Keras tests, and what NumPy says that training it gives."""

import keras
import numpy as np
import pytest

import horovod.keras as hvd

KERAS_3 = hasattr(keras, "ops")
BACKEND = keras.backend.backend()
BACKENDS = ["tensorflow", "torch", "jax"] if KERAS_3 else ["tensorflow"]
# The modules with an SGD and an Adam.
FAMILIES = {"new": keras.optimizers, **({} if KERAS_3 else {"legacy": keras.optimizers.legacy})}
BATCH = 2
START = [np.array([[0.5], [-0.25], [0.125]], "float32"), np.array([0.25], "float32")]

each_family = pytest.mark.parametrize("optimizers", FAMILIES.values(), ids=FAMILIES)


def on(*backends, slow=(), slots="2"):
    """Runs a test on two ranks for each of these back ends, by default for all."""
    layouts = [
        pytest.param(
            f"{slots} KERAS_BACKEND={each}", marks=[pytest.mark.slow] * (each in slow), id=each
        )
        for each in BACKENDS
        if each in backends or not backends
    ]
    return pytest.mark.ranks(*layouts)


def data(rank=None, steps=4):
    random = np.random.default_rng(hvd.rank() if rank is None else rank)
    x, y = (random.uniform(-1, 1, (8 * BATCH, width)).astype("float32") for width in (3, 1))
    return x[: steps * BATCH], y[: steps * BATCH]


def linear(optimizer=None, **options):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.set_weights(START)
    if optimizer is not None:
        model.compile(optimizer, "mse", **options)
    return model


def fit(model, *callbacks, steps=4, batches=None, **options):
    x, y = batches or data(steps=steps)
    return model.fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=list(callbacks), **options)


def gradients(weights, rank, step):
    x, y = (part[step * BATCH :] for part in data(rank, step + 1))
    error = 2 * (x @ weights[0] + weights[1] - y) / BATCH
    return [x.T @ error, error.sum(0)]


def descend(updates, rate=0.1, ranks=(0, 1), scale=1.0, momentum=0.0):
    """SGD on `scale` times the sum of the ranks' gradients.

    Each update is a step or a list of steps, and `rate` may be a list with a value for each.
    """
    weights, velocity = START, [0, 0]
    for update, lr in zip(updates, np.broadcast_to(rate, len(updates))):
        parts = [gradients(weights, rank, step) for rank in ranks for step in np.atleast_1d(update)]
        velocity = [momentum * v + scale * sum(g) for v, g in zip(velocity, zip(*parts))]
        weights = [w - lr * v for w, v in zip(weights, velocity)]
    return weights


def values(variables):
    read = keras.ops.convert_to_numpy if KERAS_3 else keras.backend.get_value
    return [np.array(read(each)) for each in variables]


def variables_of(optimizer):
    return list(optimizer.variables() if callable(optimizer.variables) else optimizer.variables)


def assert_close(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


def agreement(arrays):
    """For each array, whether it is the same on both ranks."""
    return [np.array_equal(*pair) for pair in zip(*hvd.allgather_object(arrays))]
