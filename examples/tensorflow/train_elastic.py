"""Trains the network of train.py while workers die and hosts come and go.

    hvdrun -np 2 --min-np 1 -H localhost:2 python train_elastic.py

Kill a worker while it runs. The other goes on from the last commit, and a new one joins it. Every
step uses the same images however many ranks share them, so the job learns the same model.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998; CC BY 4.0): 1797 images of 8 by 8 pixels.
"""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import horovod.tensorflow as hvd


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a digit classifier with TensorFlow.")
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


def main() -> None:
    options = parse_arguments()
    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")
    (images, labels), held_out = load_data()

    tf.keras.utils.set_random_seed(hvd.rank())  # Rank 0's weights will replace the others'.
    layers = tf.keras.layers
    model = tf.keras.Sequential([tf.keras.Input([64]), layers.Dense(64, "tanh"), layers.Dense(10)])
    optimizer = tf.keras.optimizers.SGD(options.lr, momentum=0.9)

    @tf.function(input_signature=[tf.TensorSpec([None, 64]), tf.TensorSpec([None], tf.int64)])  # type: ignore[untyped-decorator]
    def step(images: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images))
            # Summed over the ranks this is the batch's mean, even if their shares differ in size.
            loss = tf.reduce_sum(losses) / options.batch_size
        tape = hvd.DistributedGradientTape(tape, op=hvd.Sum)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        return hvd.allreduce(loss, op=hvd.Sum, name="loss")

    # This starts by giving every rank the state of rank 0, as hvd.broadcast_variables() would.
    @hvd.elastic.run
    def train(state: Any) -> None:
        while state.epoch < options.epochs:
            order = np.random.default_rng(state.epoch).permutation(len(labels))
            for end in range(options.batch_size, len(order) + 1, options.batch_size):
                own = order[end - options.batch_size : end][hvd.rank() :: hvd.size()]
                loss = step(images[own], labels[own])
            state.epoch += 1
            if hvd.rank() == 0:
                print(f"epoch {state.epoch}: loss {loss:.4f}, {hvd.size()} ranks", flush=True)
            state.commit()

    train(hvd.elastic.TensorFlowKerasState(model, optimizer, epoch=0))

    if hvd.rank() == 0:
        correct = np.argmax(model(held_out[0]), 1) == held_out[1]
        print(f"held-out accuracy: {np.mean(correct):.2%}")
        if options.save:
            np.savez(options.save, *model.get_weights())


if __name__ == "__main__":
    main()
