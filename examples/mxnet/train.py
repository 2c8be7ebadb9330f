"""Trains a small network to read handwritten digits with MXNet's Gluon, on any number of ranks.

    python train.py
    hvdrun -np 2 python train.py

Every step uses the same images however many ranks share them, so both learn the same model.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998; CC BY 4.0): 1797 images of 8 by 8 pixels.
"""

from __future__ import annotations

import argparse

import mxnet as mx
import numpy as np
from sklearn.datasets import load_digits

import horovod.mxnet as hvd


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a digit classifier with horovod.mxnet.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=120, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--save", metavar="FILE", help="write the weights to this .npz file")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    hvd.init()
    mx.random.seed(hvd.rank())
    context = mx.gpu(hvd.local_rank()) if mx.context.num_gpus() else mx.cpu()
    pixels, digits = load_digits(return_X_y=True)
    images = pixels / 8 - 1
    held_out, training = np.split(np.random.default_rng(0).permutation(1797), [1797 // 5])

    model = mx.gluon.nn.HybridSequential()
    model.add(mx.gluon.nn.Dense(64, activation="tanh"), mx.gluon.nn.Dense(10))
    model.initialize(mx.init.Xavier(), context)
    model.hybridize()
    params = model.collect_params()
    hvd.broadcast_parameters(params, root_rank=0)
    trainer = hvd.DistributedTrainer(params, "sgd", {"learning_rate": options.lr, "momentum": 0.9})
    cross_entropy = mx.gluon.loss.SoftmaxCrossEntropyLoss()

    for epoch in range(options.epochs):
        order = np.random.default_rng(epoch).permutation(training)
        for end in range(options.batch_size, len(order) + 1, options.batch_size):
            own = order[end - options.batch_size : end][hvd.rank() :: hvd.size()]
            with mx.autograd.record():
                scores = model(mx.nd.array(images[own], context))
                losses = cross_entropy(scores, mx.nd.array(digits[own], context))
            losses.backward()
            trainer.step(options.batch_size / hvd.size())
        loss = hvd.allreduce(losses.sum() / options.batch_size, name="loss", op=hvd.Sum)
        if hvd.rank() == 0:
            print(f"epoch {epoch + 1}: loss {loss.asscalar():.4f}, {hvd.size()} ranks")

    if hvd.rank() == 0:
        guesses = model(mx.nd.array(images[held_out], context)).asnumpy().argmax(1)
        print(f"held-out accuracy: {np.mean(guesses == digits[held_out]):.2%}")
        if options.save:
            np.savez(options.save, **{name: p.data().asnumpy() for name, p in params.items()})


if __name__ == "__main__":
    main()
