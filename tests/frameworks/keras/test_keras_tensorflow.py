"""What only Keras on TensorFlow has: tapes, sparse gradients, XLA, and the ways of Keras 2."""

import numpy as np
import pytest
import tensorflow as tf
from keras_reference import (
    KERAS_3,
    assert_close,
    data,
    descend,
    each_family,
    fit,
    linear,
    on,
    values,
)

import horovod.keras
import horovod.tensorflow
import horovod.tensorflow.keras as hvd

pytestmark = on("tensorflow")


def batches():
    return zip(*(np.split(part, 2) for part in data(steps=2)))


def test_both_modules_export_the_same_names():
    assert sorted(hvd.__all__) == sorted(horovod.keras.__all__)


@each_family
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("loop", ["eager", "clipped", "two functions", "plain tape", "allreduce"])
def test_a_tape_and_an_optimizer_reduce_once_between_them(optimizers, loop, passes):
    model = linear()
    optimizer = horovod.tensorflow.DistributedOptimizer(
        optimizers.SGD(0.1), op=hvd.Sum, backward_passes_per_step=passes
    )

    def compute(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        if loop not in ("plain tape", "allreduce"):
            tape = horovod.tensorflow.DistributedGradientTape(tape, op=hvd.Sum)
        gradients = tape.gradient(loss, model.trainable_variables)
        if loop == "allreduce":
            gradients = horovod.tensorflow.grouped_allreduce(gradients, op=hvd.Sum)
        is_clipped = loop in ("clipped", "allreduce")
        return tf.clip_by_global_norm(gradients, 1e3)[0] if is_clipped else gradients

    def apply(gradients):
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))

    if loop in ("two functions", "allreduce"):
        compute, apply = (tf.function(each, autograph=False) for each in (compute, apply))
    for x, y in batches():
        apply(compute(x, y))
    assert_close(model.get_weights(), descend([0, 1] if passes == 1 else [[0, 1]]))


def test_fit_reduces_after_a_distributed_tape_has_used_the_model():
    model = linear(hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.1), op=hvd.Sum))
    with tf.GradientTape() as tape:
        loss = model(data()[0])
    horovod.tensorflow.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    fit(model)
    assert_close(model.get_weights(), descend(range(4)))


def embedding_step(optimizer, gradient=1.0):
    table = tf.Variable(tf.zeros((3, 1)))
    rows = tf.constant([hvd.rank(), 2])
    sparse = tf.IndexedSlices(tf.fill((2, 1), gradient), rows, tf.shape(table))
    for _ in range(2):
        optimizer.apply_gradients([(sparse, table)])
    return table.numpy().ravel().tolist()


@each_family
def test_sparse_gradients(optimizers):
    def wrap(**options):
        return hvd.DistributedOptimizer(optimizers.SGD(1.0), **options)

    assert embedding_step(wrap()) == [-1, -1, -2]
    assert embedding_step(wrap(backward_passes_per_step=2, sparse_as_dense=True)) == [-1, -1, -2]
    with pytest.raises(ValueError, match="sparse_as_dense=True"):
        embedding_step(wrap(backward_passes_per_step=2))
    scaler = tf.keras.mixed_precision.LossScaleOptimizer(wrap())
    assert embedding_step(scaler, np.inf if hvd.rank() else 1.0) == [0, 0, 0]


if KERAS_3:

    def test_a_gpu_does_not_turn_xla_on(monkeypatch):
        gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [gpu])
        assert linear(tf.keras.optimizers.SGD()).jit_compile
        assert not linear(hvd.DistributedOptimizer(tf.keras.optimizers.SGD())).jit_compile

    def test_asking_for_xla_says_what_to_change():
        model = linear(hvd.DistributedOptimizer(tf.keras.optimizers.SGD()), jit_compile=True)
        with pytest.raises(Exception, match="Remove jit_compile=True"):
            fit(model)

else:

    @each_family
    def test_computed_gradients_are_reduced_already(optimizers):
        model, optimizer = linear(), hvd.DistributedOptimizer(optimizers.SGD(0.1), op=hvd.Sum)
        for x, y in batches():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - y) ** 2)
            pairs = optimizer.compute_gradients(loss, model.trainable_variables, tape=tape)
            assert_close(*hvd.allgather_object(values(gradient for gradient, _ in pairs)))
            optimizer.apply_gradients([(gradient * 0.5, variable) for gradient, variable in pairs])
        assert_close(model.get_weights(), descend([0, 1], scale=0.5))

    @pytest.mark.parametrize("passes", [1, 2])
    def test_a_v1_graph(passes):
        with tf.Graph().as_default(), tf.compat.v1.Session().as_default():
            plain = tf.keras.optimizers.legacy.SGD(0.1)
            model = linear(
                hvd.DistributedOptimizer(plain, op=hvd.Sum, backward_passes_per_step=passes)
            )
            model.set_weights([weight + hvd.rank() for weight in model.get_weights()])
            hvd.broadcast_global_variables(0)
            fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(0))
            expected = descend(range(4) if passes == 1 else [[0, 1], [2, 3]])
            assert_close(model.get_weights(), expected)
            assert hvd.allreduce(float(hvd.rank())) == 0.5
