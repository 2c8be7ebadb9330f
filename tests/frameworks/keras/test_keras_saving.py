"""A saved model knows nothing of Horovod, and load_model() makes it distributed again."""

import pickle
import warnings
import zipfile

import keras
import pytest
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
    variables_of,
)

import horovod.keras as hvd

pytestmark = on(slow=["tensorflow", "torch"])


class Custom(keras.optimizers.SGD):
    pass


def save(model, path):
    model.save(str(path))
    return str(path)


@each_family
@pytest.mark.parametrize("suffix", [".keras"] if KERAS_3 else [".keras", ".h5", ""])
def test_training_goes_on_where_it_stopped(optimizers, suffix, tmp_path):
    if optimizers is not keras.optimizers and suffix == ".keras":
        suffix = ".hdf5"  # Keras 2 cannot load a legacy optimizer from a .keras file.
    momentum = 0.9 if suffix else 0.0  # Nor does it load any slots from a SavedModel.
    model = linear(hvd.DistributedOptimizer(optimizers.SGD(0.1, momentum=momentum)))
    fit(model, steps=2)
    loaded = hvd.load_model(save(model, tmp_path / f"model{suffix}"))
    fit(loaded, batches=[part[4:] for part in data()])
    assert_close(loaded.get_weights(), descend(range(4), scale=0.5, momentum=momentum))


@pytest.mark.parametrize("scaled", [False, True])
def test_the_file_is_that_of_a_plain_model(scaled, tmp_path):
    optimizer = keras.optimizers.Adam(0.1)
    if scaled and KERAS_3:
        optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, dynamic_growth_steps=2)
    model = linear(hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2))
    fit(model, steps=3)
    path = save(model, tmp_path / "model.keras")
    with zipfile.ZipFile(path) as archive:
        assert b"horovod" not in archive.read("config.json")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        plain = keras.models.load_model(path)
        again = hvd.load_model(path, backward_passes_per_step=2)
        if KERAS_3:
            again.load_weights(path)
    assert type(plain.optimizer) is type(optimizer)
    state = values(variables_of(plain.optimizer))
    assert_close(state, values(variables_of(model.optimizer))[: len(state)], 0)
    assert_close(state, values(variables_of(again.optimizer))[: len(state)], 0)


def test_custom_optimizers_are_wrapped_however_they_are_named(tmp_path):
    model = linear(hvd.DistributedOptimizer(Custom(0.1)))
    fit(model, steps=1)
    path = save(model, tmp_path / "model.keras")
    for naming in ({"custom_optimizers": [Custom]}, {"custom_objects": {"Custom": Custom}}):
        loaded = hvd.load_model(path, op=hvd.Sum, **naming)
        assert isinstance(loaded.optimizer, Custom)
        loaded.set_weights(linear().get_weights())
        fit(loaded, steps=1)
        assert_close(loaded.get_weights(), descend([0]))


@each_family
@pytest.mark.parametrize("scaled", [False, True])
def test_wrapping_keeps_the_moments_and_the_place_in_a_schedule(optimizers, scaled):
    def train(wrap):
        optimizer = optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5))
        if scaled:
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, dynamic_growth_steps=2)
        model = linear(optimizer)
        fit(model, batches=data(0, 3))
        model.compile(wrap(optimizer), "mse")
        fit(model, batches=data(1, 3))
        scale = [getattr(model.optimizer, "dynamic_scale" if KERAS_3 else "loss_scale", 0.0)]
        return values([*model.weights, *variables_of(model.optimizer), *scale * scaled])

    assert_close(train(hvd.DistributedOptimizer), train(lambda optimizer: optimizer))


@each_family
def test_wrapping_keeps_what_the_config_omits(optimizers):
    class Tuned(optimizers.SGD):
        def __init__(self, *args, boost=1.0, **kwargs):
            super().__init__(*args, **kwargs)
            self.boost = boost

    plain = Tuned(boost=3.0)
    plain.iterations.assign(7)
    plain.apply_gradients = lambda pairs: None
    optimizer = hvd.DistributedOptimizer(plain)
    assert optimizer.apply_gradients is not plain.apply_gradients
    assert (optimizer.boost, values([optimizer.iterations])) == (3.0, [7])


if KERAS_3:  # No optimizer of Keras 2 can be pickled.

    def test_a_pickle_holds_the_plain_optimizer():
        plain = keras.optimizers.Adam(0.25)
        optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
        loaded = pickle.loads(pickle.dumps(optimizer))
        assert type(loaded) is type(plain) and loaded.get_config() == plain.get_config()


def test_a_model_without_an_optimizer_loads(tmp_path):
    loaded = hvd.load_model(save(linear(), tmp_path / "model.keras"))
    assert_close(loaded.get_weights(), descend([]))
