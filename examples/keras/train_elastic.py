"""Trains the network of train.py while workers die and hosts come and go, on any Keras.

    hvdrun -np 2 --min-np 1 -H localhost:2 python train_elastic.py

Kill a worker while it runs. The other goes on from the last commit, and a new one joins it.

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


@hvd.elastic.run
def train(state: Any, images: Any, digits: Any, options: argparse.Namespace) -> None:
    """Starts on all ranks with the state of rank 0, and again whenever ranks come or go."""
    # Each batch is dealt out to the ranks that there are now.
    share = max(1, options.batch_size // hvd.size())
    usable = len(digits) - len(digits) % (share * hvd.size())
    own = slice(hvd.rank(), usable, hvd.size())
    state.model.fit(
        images[own],
        digits[own],
        batch_size=share,
        shuffle=False,
        initial_epoch=state.epoch,
        epochs=options.epochs,
        verbose=2 if hvd.rank() == 0 else 0,
        callbacks=[
            hvd.callbacks.MetricAverageCallback(),
            hvd.callbacks.LearningRateScheduleCallback(options.lr, 0.9),
            hvd.elastic.UpdateEpochStateCallback(state),
            hvd.elastic.CommitStateCallback(state, batches_per_commit=4),
        ],
    )


def main() -> None:
    options = parse_arguments()
    hvd.init()
    keras.utils.set_random_seed(options.seed)
    training, held_out = load_data()
    model = make_model(options.lr)
    train(hvd.elastic.KerasState(model, epoch=0), *training, options)
    if hvd.rank() == 0:
        images, digits = held_out
        score = np.mean(model.predict_on_batch(images).argmax(1) == digits)
        print(f"held-out accuracy: {score:.2%} ({len(digits)} images, {hvd.size()} ranks)")
        if options.save:
            model.save(options.save)


if __name__ == "__main__":
    main()
