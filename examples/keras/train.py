"""Trains a small network to read handwritten digits, with Keras 2 or any back end of Keras 3.

    python train.py
    KERAS_BACKEND=jax hvdrun -np 4 python train.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998; CC BY 4.0): 1797 images of 8 by 8 pixels.
"""

from __future__ import annotations

import argparse
from typing import Any

import keras
import numpy as np
from sklearn.datasets import load_digits

import horovod.keras as hvd


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a digit classifier with Horovod's API.")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=120, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=0.2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", metavar="FILE.keras", help="where rank 0 saves the model")
    return parser.parse_args()


def load_data() -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """Returns the training set, and the fifth of the images that is held out from it."""
    pixels, digits = load_digits(return_X_y=True)
    images, digits = pixels.astype("float32") / 8 - 1, digits.astype("int32")
    order = np.random.default_rng(0).permutation(len(digits))
    held_out, training = order[: len(order) // 5], order[len(order) // 5 :]
    return (images[training], digits[training]), (images[held_out], digits[held_out])


def make_model(lr: float) -> keras.Model:
    layers = [keras.Input((64,)), keras.layers.Dense(64, "tanh"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential(layers)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(lr, momentum=0.9))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def train(model: keras.Model, images: Any, digits: Any, options: argparse.Namespace) -> None:
    # All ranks must take the same number of steps, so the rows that are left over are dropped.
    share = max(1, options.batch_size // hvd.size())
    usable = len(digits) - len(digits) % (share * hvd.size())
    own = slice(hvd.rank(), usable, hvd.size())
    model.fit(
        images[own],
        digits[own],
        batch_size=share,
        epochs=options.epochs,
        verbose=2 if hvd.rank() == 0 else 0,
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
            hvd.callbacks.MetricAverageCallback(),
            hvd.callbacks.LearningRateScheduleCallback(options.lr, 0.9),
        ],
    )


def main() -> None:
    options = parse_arguments()
    hvd.init()
    keras.utils.set_random_seed(options.seed)
    training, held_out = load_data()
    model = make_model(options.lr)
    train(model, *training, options)
    if hvd.rank() == 0:
        images, digits = held_out
        score = np.mean(model.predict_on_batch(images).argmax(1) == digits)
        print(f"held-out accuracy: {score:.2%} ({len(digits)} images, {hvd.size()} ranks)")
        if options.save:
            model.save(options.save)


if __name__ == "__main__":
    main()
