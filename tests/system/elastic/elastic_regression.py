"""A regression for elastic jobs to train with NumPy, and the same training in one process."""

import numpy as np

# Any size up to 6 divides the batch.
SAMPLES, BATCH, FEATURES = 300, 60, 8
# Far from convergence, a step that is lost or repeated shows in the weights for ever.
RATE = 1e-5

_random = np.random.default_rng(0)
INPUTS, TARGETS = _random.normal(size=(SAMPLES, FEATURES)), _random.normal(size=SAMPLES)


def batch_of(step):
    epoch, start = divmod(step * BATCH, SAMPLES)
    return np.random.default_rng(epoch).permutation(SAMPLES)[start : start + BATCH]


def gradient(weights, ids):
    return INPUTS[ids].T @ (INPUTS[ids] @ weights - TARGETS[ids]) / len(ids)


def descend(weights, momentum, gradient):
    """In place, so that a commit which kept references would show."""
    momentum *= 0.9
    momentum += gradient
    weights -= RATE * momentum


def undisturbed(steps):
    weights, momentum = np.ones(FEATURES), np.zeros(FEATURES)
    for step in range(steps):
        descend(weights, momentum, gradient(weights, batch_of(step)))
    return weights.tolist()
