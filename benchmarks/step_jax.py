"""Times a jitted training step with horovod.jax and with JAX's own collectives between processes.

Usage: python step_jax.py [-np N]

The same processes run all the contenders in turn, and must end with the same weights.
"""

from __future__ import annotations

import argparse
import socket
import statistics
import subprocess
import sys
import time
from typing import Any, Callable

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tables import print_table

import horovod.jax as hvd

# The widths of the layers, and the steps in a sample.
MODELS = [((64, 64, 10), 40), ((256,) * 9, 10), ((1024,) * 5, 2)]
BATCH = 32
SAMPLES = 11


class Contender:
    """A step, and the values that it works on."""

    def __init__(self, step: Callable[..., Any], state: Any, batch: Any) -> None:
        self.step, self.state, self.batch = step, state, batch
        self.times: list[float] = []

    def run(self, steps: int) -> float:
        """Returns the milliseconds for each step."""
        begin = time.perf_counter()
        for _ in range(steps):
            self.state = self.step(self.state, self.batch)
        jax.block_until_ready(self.state)
        return (time.perf_counter() - begin) / steps * 1e3


def make_contenders(widths: tuple[int, ...]) -> dict[str, Contender]:

    random = np.random.default_rng(0)
    params = [
        (random.normal(0, rows**-0.5, (rows, columns)).astype("f"), np.zeros(columns, "f"))
        for rows, columns in zip(widths, widths[1:])
    ]
    batch = random.normal(size=(hvd.size(), BATCH, widths[0])).astype("f")[hvd.rank()]
    sgd = optax.sgd(0.01, momentum=0.9)
    start = jax.device_get((params, sgd.init(params)))

    def loss(params: Any, x: Any) -> Any:
        for weight, bias in params:
            x = jax.nn.tanh(x @ weight + bias)
        return ((x - 0.5) ** 2).mean()

    def step_of(optimizer: Any) -> Callable[..., Any]:
        def step(state: Any, batch: Any) -> Any:
            updates, opt_state = optimizer.update(jax.grad(loss)(state[0], batch), state[1])
            return optax.apply_updates(state[0], updates), opt_state

        return step

    def local(optimizer: Any) -> Contender:
        step = jax.jit(step_of(optimizer), donate_argnums=0)
        return Contender(step, jax.tree.map(jax.numpy.array, start), jax.numpy.array(batch))

    mesh = Mesh(np.array(jax.devices()), ("ranks",))
    whole, split = PartitionSpec(), PartitionSpec("ranks")

    def spanning(step: Callable[..., Any]) -> Contender:
        def spread(spec: PartitionSpec, value: Any) -> Any:
            return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), value.copy())

        state = jax.tree.map(lambda value: spread(whole, value), start)
        return Contender(jax.jit(step, donate_argnums=0), state, spread(split, batch))

    by_hand = step_of(sgd._replace(update=lambda g, s: sgd.update(jax.lax.pmean(g, "ranks"), s)))
    specs: dict[str, Any] = {"in_specs": (whole, split), "out_specs": whole, "check_vma": False}
    return {
        "hvdrun": local(hvd.DistributedOptimizer(sgd)),
        f"JAX {jax.__version__}, sharded `jit`": spanning(step_of(sgd)),
        f"JAX {jax.__version__}, `shard_map` and `pmean`": spanning(
            jax.shard_map(by_hand, mesh=mesh, **specs)
        ),
        "No communication": local(sgd),
    }


def measure(widths: tuple[int, ...], steps: int) -> dict[str, float]:

    contenders = make_contenders(widths)
    for _ in range(1 + SAMPLES):
        for contender in contenders.values():
            hvd.barrier()
            contender.times.append(float(hvd.allreduce(contender.run(steps), op=hvd.Max)))
    ours, *peers, alone = (
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(contender.state[0])])
        for contender in contenders.values()
    )
    # Training alone must give other weights, or this check would show nothing.
    tolerance = np.abs(ours - alone).max() / 100
    if not all(np.abs(ours - peer).max() < tolerance for peer in peers):
        sys.exit("the contenders' weights differ")
    return {name: statistics.median(c.times[1:]) for name, c in contenders.items()}


def work(address: str) -> None:

    hvd.init()
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, hvd.size(), hvd.rank(), coordinator_bind_address=address)
    columns = [measure(*model) for model in MODELS]
    if hvd.rank() != 0:
        return
    rows = {name: [column[name] for column in columns] for name in columns[0]}
    ours, *peers, _ = rows.values()
    rows["hvdrun ÷ the faster of JAX's"] = [own / min(rest) for own, *rest in zip(ours, *peers)]
    counts = [sum((a + 1) * b for a, b in zip(widths, widths[1:])) for widths, _ in MODELS]
    print_table(
        ["", *(f"{count:,} parameters" for count in counts)],
        [[name, *(f"{value:.3g}" for value in row)] for name, row in rows.items()],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-np", type=int, default=2)
    parser.add_argument("--coordinator", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.coordinator:
        return work(options.coordinator)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = ["hvdrun", "-np", str(options.np), sys.executable, __file__, "--coordinator", address]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=900, check=True)
    for line in output.stdout.splitlines():
        if line.startswith("[0]<stdout>:|"):
            print(line.partition(":")[2])


if __name__ == "__main__":
    main()
