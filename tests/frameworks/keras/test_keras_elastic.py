"""KerasState and its callbacks. test_keras_example.py kills real ranks."""

import functools

import keras
import numpy as np
import pytest
from keras_reference import (
    KERAS_3,
    START,
    agreement,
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
from horovod.common import _job
from horovod.keras import elastic

pytestmark = on()


@each_family
def test_sync_reaches_a_rank_that_has_never_trained(optimizers):
    scaler = keras.mixed_precision.LossScaleOptimizer(
        optimizers.Adam(0.1), initial_scale=4.0, dynamic_growth_steps=2
    )
    model = linear(scaler)
    if hvd.rank() == 0:
        fit(model, steps=3)
        model.optimizer.learning_rate = 0.25
    state = elastic.KerasState(model, scaler.inner_optimizer, epoch=7 + hvd.rank())
    state.sync()
    scale = getattr(scaler, "dynamic_scale", None) if hasattr(keras, "ops") else scaler.loss_scale
    assert values([scale, scaler.learning_rate, scaler.iterations]) == [8, 0.25, 3]
    assert all(agreement(values([*model.weights, *variables_of(scaler)])))
    assert state.epoch == 7


def test_sync_leaves_local_variables_and_restore_undoes_changes():
    model = linear(hvd.DistributedOptimizer(keras.optimizers.SGD()))
    model.optimizer.register_local_var(model.weights[1])
    model.set_weights([weight + hvd.rank() for weight in START])
    state = elastic.KerasState(model, batch=0)
    state.sync()
    for _ in range(2):
        for weight in model.weights:
            weight.assign_add(weight * 2)
        state.batch = 5
        state.restore()
        assert_close(model.get_weights(), [START[0], START[1] + hvd.rank()], 0)
        assert state.batch == 0


@each_family
def test_a_failure_between_two_passes_of_a_step_changes_nothing(optimizers):
    plain = optimizers.SGD(0.1, momentum=0.9)
    model = linear(hvd.DistributedOptimizer(plain, op=hvd.Sum, backward_passes_per_step=2))
    state, starts = elastic.KerasState(model, batch=-1), []

    def fail(batch, logs):
        if len(starts) == 1 and batch == 4 and hvd.rank() == 1:
            raise hvd.HorovodInternalError("as if a peer were lost")

    @elastic.run
    def train(state):
        starts.append(state.batch + 1)
        fit(
            model,
            keras.callbacks.LambdaCallback(on_batch_end=fail),
            elastic.UpdateBatchStateCallback(state),
            elastic.CommitStateCallback(state, 3),
            batches=[part[2 * starts[-1] :] for part in data(steps=8)],
        )

    def forget():
        """A worker that replaces rank 1 starts without its sums."""
        for total in model.optimizer._horovod.sums.values() if hvd.rank() else ():
            total.assign(total * 0)

    state.register_reset_callbacks([forget])
    train(state)  # Rank 0 fails within its next step.
    assert starts == [0, 3]
    assert_close(model.get_weights(), descend([[0, 1], [2, 3], [4, 5], [6, 7]], momentum=0.9))


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_an_accumulation_keeps_its_total_when_the_job_shrinks(op, monkeypatch):
    plain = keras.optimizers.SGD(0.1)
    model = linear(hvd.DistributedOptimizer(plain, op=op, backward_passes_per_step=2))
    state = elastic.KerasState(model)
    fit(model, steps=1)
    state.sync()  # Without a reset, each rank keeps its own part.
    with monkeypatch.context() as patch:  # The commit is that of a job with each rank twice.
        patch.setattr(_job, "current", _job.current._replace(size=4))
        state.commit()
    state.restore()
    state.on_reset()
    state.sync()
    fit(model, batches=[part[2:] for part in data(steps=2)])
    expected = descend([[0, 0, 1]]) if op == hvd.Sum else descend([[0, 1]], scale=0.5)
    assert_close(model.get_weights(), expected)


def fit_with_failures(model, failures, run_fit, commit_every=1):
    """Rank 1 fails before each (epoch, batch) once. Returns all that began on that rank."""
    state, begun, failures = elastic.KerasState(model, epoch=0, batch=0), [], list(failures)

    def begin(batch, logs=None):
        if (state.epoch, batch) in failures[:1]:
            del failures[0]
            if hvd.rank() == 1 or batch == "end":  # Rank 0 would commit the whole epoch.
                raise hvd.HorovodInternalError("as if a peer were lost")
        begun.append((state.epoch, batch))

    @elastic.run
    def train(state):
        run_fit(
            keras.callbacks.LambdaCallback(
                on_batch_begin=begin, on_epoch_end=lambda *_: begin("end")
            ),
            elastic.CommitStateCallback(state, commit_every),  # Horovod's scripts list it first.
            elastic.UpdateBatchStateCallback(state),
            elastic.UpdateEpochStateCallback(state),
            initial_epoch=state.epoch,
        )

    train(state)
    return [each for each in hvd.broadcast_object(begun, 1) if each[1] != "end"]


def summing(**options):
    plain = keras.optimizers.SGD(0.1, momentum=0.5)
    return linear(hvd.DistributedOptimizer(plain, op=hvd.Sum), **options)


@pytest.mark.parametrize("length", [1, 2], ids="{} steps per execution".format)
def test_fit_resumes_after_the_last_committed_batch(length):
    model = summing(steps_per_execution=length)
    failures = [(0, 2), (0, 4), (1, 0), (1, 2)]
    begun = fit_with_failures(model, failures, functools.partial(fit, model, steps=6, epochs=2))
    assert begun == [(epoch, batch) for epoch in (0, 1) for batch in range(0, 6, length)]
    assert_close(model.get_weights(), descend([*range(6)] * 2, momentum=0.5))


@pytest.mark.parametrize("has_length", [True, False])
def test_a_batch_that_runs_again_to_end_an_epoch_changes_nothing(has_length):
    def run_fit(*callbacks, initial_epoch):
        batches = ((x, y) for x, y in zip(*(np.split(part, 3) for part in data(steps=3))))
        if has_length:
            return fit(model, *callbacks, steps=3)
        return model.fit(batches, shuffle=False, verbose=0, callbacks=list(callbacks))

    model = summing()
    fit_with_failures(model, [(0, 1), (0, "end")], run_fit)
    assert_close(model.get_weights(), descend(range(3), momentum=0.5))
    # Keras 2 also counts the step that finds the end of the data.
    assert values([model.optimizer.iterations]) == [3 if KERAS_3 or has_length else 4]


def test_a_resized_job_resumes_at_the_same_share_of_the_epoch(monkeypatch):
    def interrupt(batch, logs):
        if batch == 1:
            raise KeyboardInterrupt

    model, begun, watch = linear(keras.optimizers.SGD()), [], keras.callbacks.LambdaCallback
    state = elastic.KerasState(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_job, "current", _job.current._replace(size=4))
        fit(model, elastic.CommitStateCallback(state), watch(on_batch_begin=interrupt), steps=3)
    state.restore()
    note = watch(on_batch_begin=lambda batch, logs: begun.append(batch))
    schedule = hvd.callbacks.LearningRateScheduleCallback(0.25, 1)
    fit(model, elastic.CommitStateCallback(state), note, schedule, steps=6)
    assert begun == [2, 3, 4, 5] and values([model.optimizer.learning_rate]) == [0.25]


def test_objects_in_containers_are_restored_in_place():
    model, other = linear(keras.optimizers.SGD()), linear(keras.optimizers.Adam(0.1))
    layer, optimizer = linear().layers[0], keras.optimizers.SGD(0.1, momentum=0.5)
    parts = {"models": [other, model], "rest": (layer, optimizer)}
    state = elastic.KerasState(model, parts=parts)
    with pytest.raises(ValueError, match=r"call its build\(model.trainable_variables\)"):
        state.sync()
    optimizer.build(layer.trainable_variables)
    watched = [*other.weights, *variables_of(other.optimizer), layer.bias, optimizer.iterations]
    for each in watched:
        each.assign(each * 0 + 1 + hvd.rank())
    state.commit()
    state.sync()
    for each in watched:
        each.assign(each * 7)
    state.restore()
    assert all((each == 1).all() for each in values(watched))
    found = [*state.parts["models"], *state.parts["rest"]]
    assert list(map(id, found)) == list(map(id, [other, model, layer, optimizer]))


def test_a_reset_makes_the_broadcast_callback_act_again_as_a_newcomers_would():
    model = linear(keras.optimizers.SGD(0.1), run_eagerly=True)
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    for reset, alike in [(False, True), (False, False), (True, True)]:
        if reset:
            hvd.allgather_object("both ranks have finished")
            hvd.shutdown()
            hvd.init()
        with pytest.warns(UserWarning, match="not distributed"):
            fit(model, broadcast, steps=1)
        assert agreement(model.get_weights()) == [alike, alike]


def test_the_callbacks_count_epochs_and_batches():
    class Recorder:
        epoch, batch = 2, 1

        def commit(self):
            commits.append((self.epoch, self.batch))

    state, commits, steps = Recorder(), [], []
    callbacks = [
        elastic.UpdateBatchStateCallback(state),
        elastic.UpdateEpochStateCallback(state),
        elastic.CommitStateCallback(state, batches_per_commit=2),
    ]
    watch = lambda *_: steps.append(callbacks[0].params["steps"])  # noqa: E731
    model = linear(keras.optimizers.SGD())
    fit(model, *callbacks, keras.callbacks.LambdaCallback(on_epoch_begin=watch), steps=3, epochs=2)
    assert commits == [(2, 1), (3, 0), (3, 0), (3, 2), (4, 0)]
    assert steps == [2, 3]
    fit(model, *callbacks, steps=3, initial_epoch=4, epochs=6)
    assert state.epoch == 6


def test_a_subclass_may_override_commit():
    class Counting(elastic.CommitStateCallback):
        def commit(self):
            self.state.calls += 1
            super().commit()

    model = linear(hvd.DistributedOptimizer(keras.optimizers.SGD()))
    state = elastic.KerasState(model, calls=0)
    fit(model, Counting(state))
    state.restore()
    assert state.calls == 5


def test_the_model_must_be_built():
    with pytest.raises(ValueError, match="must be built"):
        elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))
    with pytest.raises(ValueError, match=r"must be built|not yet been created"):
        elastic.KerasState(linear(), more=[keras.Sequential([keras.layers.Dense(1)])]).sync()
    with pytest.raises(ValueError, match="expected a Keras model"):
        elastic.KerasState([])
