"""The callbacks, in a real fit()."""

import pickle

import keras
import numpy as np
import pytest
from keras_reference import (
    START,
    agreement,
    assert_close,
    descend,
    each_family,
    fit,
    linear,
    on,
    values,
    variables_of,
)

import horovod.keras as hvd
from horovod.keras import callbacks

pytestmark = on(slow=["tensorflow", "torch"])


class Rates(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_begin(self, batch, logs=None):
        self.seen += values([self.model.optimizer.learning_rate])


@each_family
@pytest.mark.parametrize("repeated", [True, False])
def test_the_broadcast_covers_weights_and_slots_but_not_local_ones(optimizers, repeated):
    model = linear(hvd.DistributedOptimizer(optimizers.Adam(0.1 + hvd.rank())))
    model.set_weights([weight + hvd.rank() for weight in START])
    model.optimizer.register_local_var(model.weights[1])
    local = model.weights[1] if repeated else None
    fit(model, callbacks.BroadcastGlobalVariablesCallback(1, local_variables=local), steps=1)
    variables = [*model.weights, *variables_of(model.optimizer), model.optimizer.learning_rate]
    arrays = values(variables)
    assert agreement(arrays) == [array.shape != (1,) for array in arrays]
    assert arrays[-1] == np.float32(1.1)


def test_the_broadcast_warns_of_a_plain_optimizer():
    model = linear(keras.optimizers.SGD(0.1))
    with pytest.warns(UserWarning, match="optimizer is not distributed"):
        fit(model, callbacks.BroadcastGlobalVariablesCallback(1), steps=1)
    assert_close(model.get_weights(), descend([0], ranks=[1]))


def test_models_that_differ_fail_the_broadcast_on_all_ranks():
    with pytest.raises(hvd.HorovodMismatchError, match="rank 0 has 1 and rank 1 has 2"):
        hvd.broadcast_variables(linear().weights[: 1 + hvd.rank()], 0)
    with pytest.raises(hvd.HorovodMismatchError, match=r"cannot broadcast .*(kernel|bias)"):
        hvd.broadcast_variables([linear().weights[hvd.rank()]], 0)
    with pytest.raises(ValueError, match="must be a variable"):
        callbacks.BroadcastGlobalVariablesCallback(0, local_variables=["bias"])


def test_metrics_are_averaged_over_the_ranks_that_have_them():
    own = {}

    def note(epoch, logs):
        own.update(logs)
        logs.update({"note": "text", "vector": np.full(2, hvd.rank()), f"only{hvd.rank()}": 3})
        logs["ragged"] = [[1], [2, 3]]

    before = keras.callbacks.LambdaCallback(on_epoch_end=note)
    model = linear(hvd.DistributedOptimizer(keras.optimizers.SGD()))
    history = fit(model, before, callbacks.MetricAverageCallback()).history
    first, second = hvd.allgather_object(own["loss"])
    assert first != second
    assert history.pop("vector")[0].tolist() == [0.5, 0.5]
    assert history.pop("ragged") == [[[1], [2, 3]]]
    loss = pytest.approx((first + second) / 2)
    assert history == {"loss": [loss], "note": ["text"], f"only{hvd.rank()}": [3]}


def test_metrics_are_those_of_one_process_on_all_rows():
    class OwnError(keras.metrics.MeanAbsoluteError):
        def update_state(self, *args, **kwargs):
            return super().update_state(*args, **kwargs)

    random = np.random.default_rng(0)
    x = random.uniform(0, 0.5, (24, 3)).astype("float32")
    y = (random.uniform(size=(24, 1)) < 0.5).astype("float32")

    def history(train, validate, *more):
        kinds = keras.metrics.RootMeanSquaredError, keras.metrics.AUC, OwnError
        metrics = [kind(name=kind.__name__.lower()) for kind in kinds]
        model = linear(keras.optimizers.SGD(0.0), metrics=metrics)
        validation = x[validate], y[validate]
        return fit(model, *more, batches=(x[train], y[train]), validation_data=validation).history

    shares = [(slice(0, 3), slice(12, 22)), (slice(3, 12), slice(22, 24))][hvd.rank()]
    combined = history(*shares, callbacks.MetricAverageCallback())
    expected = history(slice(0, 12), slice(12, 24))
    assert len(expected) == 8
    assert combined == {key: pytest.approx(value, 1e-5) for key, value in expected.items()}


@each_family
def test_warmup_and_schedules_with_momentum_correction(optimizers, capsys):
    model, rates = linear(hvd.DistributedOptimizer(optimizers.SGD(1.0, momentum=0.9))), Rates()
    schedules = [
        callbacks.LearningRateWarmupCallback(0.16, warmup_epochs=2, verbose=1),
        callbacks.LearningRateScheduleCallback(0.1, 0.5, start_epoch=2, end_epoch=4),
        callbacks.LearningRateScheduleCallback(0.01, lambda e: e, 5, 6, staircase=False),
    ]
    history = fit(model, *schedules, rates, steps=2, epochs=6).history
    expected = [0.1, 0.12, 0.14, 0.16, 0.1, 0.1, 0.05, 0.05, 0.05, 0.05, 0.05, 0.055]
    assert_close(rates.seen, expected)
    assert_close(history["lr"], expected[1::2])
    # The correction makes Keras's momentum that of the textbook, whose velocity has no rate in it.
    assert_close(model.get_weights(), descend([0, 1] * 6, expected, scale=0.5, momentum=0.9))
    assert ("learning rate of 0.16" in capsys.readouterr().out) == (hvd.rank() == 0)


def test_warmup_ends_at_the_full_rate_with_several_steps_per_execution():
    model = linear(hvd.DistributedOptimizer(keras.optimizers.SGD()), steps_per_execution=2)
    history = fit(model, callbacks.LearningRateWarmupCallback(0.1, 1)).history
    assert_close(history["lr"], [0.1])


@each_family
def test_a_schedule_says_what_it_lacks(optimizers):
    with pytest.raises(ValueError, match="initial_lr"):
        callbacks.LearningRateScheduleCallback(None, 1)
    warmup = pickle.loads(pickle.dumps(callbacks.LearningRateWarmupCallback(0.1)))
    warmup.set_model(linear(optimizers.SGD()))
    warmup.set_params({"steps": None})
    with pytest.raises(ValueError, match="pass steps_per_epoch"):
        warmup.on_train_begin()
    decay = keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5)
    warmup.set_model(linear(optimizers.SGD(decay)))
    with pytest.raises(ValueError, match="a number as its learning_rate"):
        warmup.on_train_begin()


def test_the_best_model_is_kept(tmp_path):
    model = linear(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), op=hvd.Sum))
    best = callbacks.BestModelCheckpoint("score", save_weights_only=True, mode="max")
    with pytest.raises(ValueError, match="filepath"):
        fit(model, best)
    best.filepath = str(tmp_path / "best.weights.h5")
    score = keras.callbacks.LambdaCallback(on_epoch_end=lambda e, logs: logs.update(score=e % 2))
    fit(model, score, best, steps=1, epochs=3)
    model.load_weights(best.filepath)
    assert_close(model.get_weights(), descend([0, 0]))
