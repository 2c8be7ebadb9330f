"""PyTorch, TensorFlow and JAX in one process, where their native libraries could clash."""

import itertools
import sys

import pytest
from support import hvdrun

SCRIPT = """
import importlib, sys

def with_torch(torch, hvd):
    x = torch.tensor([float(hvd.rank())], requires_grad=True)
    total = hvd.allreduce(x * x + 1, op=hvd.Sum)
    total.backward()
    return total.item(), x.grad.item()

def with_tensorflow(tf, hvd):
    @tf.function
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = hvd.allreduce(x * x + 1, op=hvd.Sum)
        return total, tape.gradient(total, x)

    return function(tf.constant(float(hvd.rank())))

def with_jax(jax, hvd):
    function = jax.value_and_grad(lambda x: hvd.allreduce(x * x + 1, op=hvd.Sum))
    return jax.jit(function)(float(hvd.rank()))

# Each framework runs before the next is loaded, and again when all are.
for name in sys.argv[1:] * 2:
    framework, hvd = importlib.import_module(name), importlib.import_module("horovod." + name)
    hvd.init()
    print(name, *map(float, globals()["with_" + name](framework, hvd)))
"""
FIRST, *OTHERS = itertools.permutations(["tensorflow", "torch", "jax"])


@pytest.mark.parametrize(
    "order",
    [FIRST, *(pytest.param(order, marks=pytest.mark.slow) for order in OTHERS)],
    ids="-".join,
)
def test_any_order_of_imports(order, tmp_path):
    script = tmp_path / "together.py"
    script.write_text(SCRIPT)
    result = hvdrun("-np", 2, sys.executable, script, *order, timeout=280).check()
    for rank in range(2):
        assert result.out(rank) == [f"{name} 3.0 {4.0 * rank}" for name in order * 2]
