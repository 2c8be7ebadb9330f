"""Trains a small network to read handwritten digits with JAX and Optax, on any number of ranks.

    python train.py
    hvdrun -np 2 python train.py
    hvdrun -np 2 --min-np 1 -H localhost:2 python train.py     # Survives the loss of a rank.

Every step uses the same images however many ranks share them, so all three learn the same model.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998; CC BY 4.0): 1797 images of 8 by 8 pixels.
"""

from __future__ import annotations

import argparse
from typing import Any

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import horovod.jax as hvd


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a digit classifier with horovod.jax.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=120, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--save", metavar="FILE", help="write the weights to this .npz file")
    return parser.parse_args()


def load_data() -> tuple[Any, Any]:
    """Returns the training images and labels, and the fifth of them that is held out."""
    pixels, digits = load_digits(return_X_y=True)
    images = (pixels / 8 - 1).astype(np.float32)
    held_out, training = np.split(np.random.default_rng(0).permutation(1797), [1797 // 5])
    return (images[training], digits[training]), (images[held_out], digits[held_out])


def make_params() -> dict[str, Any]:
    random = np.random.default_rng(0)
    params = {
        "w1": random.normal(size=(64, 64)) / 8,
        "b1": np.zeros(64),
        "w2": random.normal(size=(64, 10)) / 8,
        "b2": np.zeros(10),
    }
    return {name: jax.device_put(value.astype(np.float32)) for name, value in params.items()}


def predict(params: Any, images: Any) -> Any:
    return jax.nn.tanh(images @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]


def main() -> None:
    options = parse_arguments()
    hvd.init()
    (images, labels), held_out = load_data()
    optimizer = hvd.DistributedOptimizer(optax.sgd(options.lr, momentum=0.9), op=hvd.Sum)

    def share_of_loss(params: Any, images: Any, labels: Any) -> Any:
        """Summed over the ranks this is the batch's mean, even if their shares differ in size."""
        losses = optax.softmax_cross_entropy_with_integer_labels(predict(params, images), labels)
        return losses.sum() / options.batch_size

    @jax.jit
    def step(params: Any, opt_state: Any, images: Any, labels: Any) -> Any:
        loss, gradients = jax.value_and_grad(share_of_loss)(params, images, labels)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, hvd.allreduce(loss, op=hvd.Sum)

    # This starts by giving every rank the state of rank 0, as hvd.broadcast_parameters() would.
    @hvd.elastic.run
    def train(state: hvd.elastic.JaxState) -> None:
        while state.epoch < options.epochs:
            order = np.random.default_rng(state.epoch).permutation(len(labels))
            for end in range(options.batch_size, len(order) + 1, options.batch_size):
                own = order[end - options.batch_size : end][hvd.rank() :: hvd.size()]
                state.params, state.opt_state, loss = step(
                    state.params, state.opt_state, images[own], labels[own]
                )
            state.epoch += 1
            if hvd.rank() == 0:
                print(
                    f"epoch {state.epoch}: loss {float(loss):.4f}, {hvd.size()} ranks", flush=True
                )
            state.commit()

    params = make_params()
    state = hvd.elastic.JaxState(params=params, opt_state=optimizer.init(params), epoch=0)
    train(state)

    if hvd.rank() == 0:
        correct = np.argmax(jax.jit(predict)(state.params, held_out[0]), 1) == held_out[1]
        print(f"held-out accuracy: {np.mean(correct):.2%}")
        if options.save:
            np.savez(options.save, **state.params)


if __name__ == "__main__":
    main()
