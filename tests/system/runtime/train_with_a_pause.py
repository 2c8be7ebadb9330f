"""Trains, and waits halfway until a file exists. Prints all that depends on the network.

Usage: train_with_a_pause.py FILE [elastic]
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import numpy as np

import horovod.numpy as hvd
from horovod.common.elastic import ObjectState, run_fn

STEPS = 20
MARK = b"these bytes are a secret"


def train(state: ObjectState) -> None:
    print("training as one of", hvd.size(), flush=True)
    while state.step < STEPS:
        if state.step == STEPS // 2:
            print("paused as process", os.getpid(), file=sys.stderr, flush=True)
            while not Path(sys.argv[1]).exists():
                time.sleep(0.01)
        noise = np.random.default_rng([state.step, hvd.rank()]).normal(size=state.weights.size)
        state.weights = state.weights - 0.1 * hvd.allreduce(state.weights + noise)
        assert hvd.broadcast_object(MARK * 100) == MARK * 100
        state.step += 1
        state.commit()
    print("weights", hashlib.sha256(state.weights).hexdigest())


if __name__ == "__main__":
    hvd.init()
    start = ObjectState(hvd.broadcast_object, hvd.rank, step=0, weights=np.zeros(150_000))
    (run_fn(train) if "elastic" in sys.argv else train)(start)
