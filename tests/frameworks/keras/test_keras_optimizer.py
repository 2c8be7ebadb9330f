"""DistributedOptimizer in fit() and in custom loops.

Most tests sum the gradients, because an average that is taken twice would look right.
"""

import gc
import weakref

import keras
import numpy as np
import pytest
from keras_reference import (
    BACKEND,
    BATCH,
    KERAS_3,
    START,
    agreement,
    assert_close,
    data,
    descend,
    each_family,
    fit,
    gradients,
    linear,
    on,
    values,
)

import horovod.keras as hvd


def summing(optimizers=keras.optimizers, **options):
    return hvd.DistributedOptimizer(optimizers.SGD(0.1), op=hvd.Sum, **options)


def tensors(arrays):
    convert = keras.ops.convert_to_tensor if KERAS_3 else keras.backend.constant
    return [None if each is None else convert(np.asarray(each, "float32")) for each in arrays]


@pytest.fixture
def float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    yield
    keras.mixed_precision.set_global_policy("float32")


@on()
@each_family
def test_fit_averages_like_one_process_on_the_combined_batch(optimizers):
    optimizer = optimizers.SGD(0.1, momentum=0.9)
    model = linear(hvd.DistributedOptimizer(optimizer, gradient_predivide_factor=4))
    fit(model)
    assert_close(model.get_weights(), descend(range(4), scale=0.5, momentum=0.9))
    assert all(agreement(model.get_weights()))


@on()
@each_family
@pytest.mark.parametrize("how", [{"run_eagerly": True}, {"steps_per_execution": 2}], ids=str)
def test_fit_reduces_each_gradient_once(optimizers, how):
    model = linear(summing(optimizers, groups=2), **how)
    fit(model)
    assert_close(model.get_weights(), descend(range(4)))


@on()
@each_family
def test_a_custom_loop_is_reduced_even_if_wrapped_twice(optimizers):
    model, optimizer = linear(), hvd.DistributedOptimizer(summing(optimizers), op=hvd.Sum)
    for step in range(2):
        own = tensors(gradients(model.get_weights(), hvd.rank(), step))
        optimizer.apply_gradients(zip(own, model.trainable_variables))
    assert_close(model.get_weights(), descend(range(2)))


@on()
@each_family
@pytest.mark.parametrize(("average", "eagerly"), [(False, False), (True, True)])
def test_accumulation_updates_after_every_third_pass(optimizers, average, eagerly):
    optimizer = hvd.DistributedOptimizer(
        optimizers.SGD(0.1, momentum=0.5),
        op=hvd.Sum,
        backward_passes_per_step=3,
        average_aggregated_gradients=average,
    )
    model = linear(optimizer, run_eagerly=eagerly)
    fit(model, steps=7)
    expected = descend([[0, 1, 2], [3, 4, 5]], scale=1 / 3 if average else 1, momentum=0.5)
    assert_close(model.get_weights(), expected)
    assert values([optimizer.iterations]) == [7]


@on()
@each_family
def test_a_schedule_counts_passes_and_adam_counts_updates(optimizers):
    decay = keras.optimizers.schedules.ExponentialDecay
    adam = optimizers.Adam(decay(0.1, 1, 0.5))
    model = linear(hvd.DistributedOptimizer(adam, op=hvd.Sum, backward_passes_per_step=2))
    fit(model, steps=4)
    # The updates fall on passes 1 and 3, whose rates are 0.1 / 2 and 0.1 / 8.
    reference = linear()
    plain = optimizers.Adam(decay(0.05, 1, 0.25))
    for steps in ([0, 1], [2, 3]):
        parts = [gradients(reference.get_weights(), rank, s) for rank in (0, 1) for s in steps]
        plain.apply_gradients(zip(tensors(map(sum, zip(*parts))), reference.trainable_variables))
    assert_close(model.get_weights(), reference.get_weights())
    assert values([model.optimizer.iterations]) == [4]


@on()
@pytest.mark.parametrize("passes", [1, 2])
def test_gradients_that_the_script_has_summed_and_changed_are_not_summed_again(passes):
    model, optimizer = linear(), summing(backward_passes_per_step=passes)
    for step in range(4):
        own = tensors(gradients(model.get_weights(), hvd.rank(), step))
        if step < 2:  # Afterwards the script leaves the sum to the optimizer.
            own = [hvd.allreduce(each, op=hvd.Sum) for each in own]
        optimizer.apply_gradients(zip([each / 2 for each in own], model.trainable_variables))
    updates = range(4) if passes == 1 else [[0, 1], [2, 3]]
    assert_close(model.get_weights(), descend(updates, scale=0.5))


@on()
def test_equal_gradients_are_summed_although_the_script_sums_its_loss():
    model, optimizer = linear(), summing()
    for _ in range(6):
        hvd.allreduce(1.0, op=hvd.Sum)
        optimizer.apply_gradients(zip(tensors([np.ones((3, 1)), [1]]), model.trainable_variables))
    assert_close(model.get_weights(), [each - 1.2 for each in START])


@on()
def test_compression_sends_float16():
    model, optimizer = linear(), summing(compression=hvd.Compression.fp16)
    own = tensors([np.full((3, 1), 1 + 2**-12), [hvd.rank()]])
    optimizer.apply_gradients(zip(own, model.trainable_variables))
    assert_close(model.get_weights(), [START[0] - 0.2, START[1] - 0.1], 1e-6)


@on()
@each_family
@pytest.mark.parametrize("scaled", [True, False])
def test_a_local_variable_keeps_its_gradient(optimizers, scaled):
    model, optimizer = linear(), summing(optimizers, scale_local_gradients=scaled)
    optimizer.register_local_var(model.weights[1])
    own = tensors([np.full((3, 1), hvd.rank() + 1), [hvd.rank() + 1]])
    optimizer.apply_gradients(zip(own, model.trainable_variables))
    step = 0.1 * (hvd.rank() + 1) / (2 if scaled else 1)
    assert_close(model.get_weights(), [START[0] - 0.3, START[1] - step])


@on()
def test_a_local_layer_may_be_built_after_the_optimizer():
    head = keras.layers.Dense(1)
    optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.SGD(0.1), local_layers=head)
    model = keras.Sequential([linear(), head])
    model.build((None, 3))
    hvd.broadcast_variables(model.weights, 0)
    model.compile(optimizer, "mse")
    fit(model)
    assert agreement(model.get_weights()) == [True, True, False, False]


@on()
def test_ranks_outside_the_process_set_train_alone():
    hvd.init(process_sets="dynamic")
    second = hvd.add_process_set([1])
    model = linear(summing(process_set=second))
    fit(model, steps=2 + hvd.rank())
    assert_close(model.get_weights(), descend(range(2 + hvd.rank()), ranks=[hvd.rank()]))
    hvd.remove_process_set(second)


@on()
@each_family
@pytest.mark.parametrize("passes", [1, 2])
def test_an_overflow_on_one_rank_makes_all_skip_the_batch(float16, optimizers, passes):
    model = linear(summing(optimizers, backward_passes_per_step=passes))
    x, y = data(steps=5)
    # The first batch overflows on rank 1 alone. A small loss keeps the others within range.
    y[:BATCH] += 1e4 * hvd.rank()
    model.fit(x, y, BATCH, shuffle=False, verbose=0, sample_weight=np.full(len(x), 1 / 8))
    updates = [1, 2, 3, 4] if passes == 1 else [[1, 2], [3, 4]]
    assert_close(model.get_weights(), descend(updates, scale=1 / 8), 1e-3)
    scale = model.optimizer.dynamic_scale if KERAS_3 else model.optimizer.loss_scale
    assert values([scale]) == [2**14]
    assert all(agreement(model.get_weights()))


@on()
@each_family
def test_a_loss_scale_optimizer_may_be_wrapped_and_overflow_in_a_local_variable(optimizers):
    scaler = keras.mixed_precision.LossScaleOptimizer(optimizers.SGD(0.1), initial_scale=2.0)
    model, optimizer = linear(), hvd.DistributedOptimizer(scaler, op=hvd.Sum)
    optimizer.register_local_var(model.weights[1])
    steps = [tensors([np.ones((3, 1)), [bias]]) for bias in (np.inf if hvd.rank() else 1, 0)]
    weights = model.trainable_variables
    if BACKEND == "jax":  # There Keras's class works only without state.
        optimizer.build(weights)
        weights, state = tensors(START), [each.value for each in optimizer.variables]
        for own in steps:
            weights, state = optimizer.stateless_apply(state, own, weights)
    else:
        for own in steps:
            optimizer.apply_gradients(zip(own, weights))
    assert_close(values(weights), [START[0] - 0.2, START[1]])


@on()
@each_family
def test_the_result_has_the_plain_class_name_and_from_config_is_distributed(optimizers):
    plain = optimizers.SGD(0.1)
    optimizer = hvd.DistributedOptimizer(plain, op=hvd.Sum)
    assert isinstance(optimizer, type(plain))
    assert (type(optimizer).__name__, type(optimizer).__module__) == ("SGD", "horovod._keras")
    assert optimizer.get_config() == plain.get_config()
    assert not hasattr(plain, "register_local_var")
    model, twin = linear(), type(optimizer).from_config(optimizer.get_config())
    own = tensors(gradients(START, hvd.rank(), 0))
    twin.apply_gradients(zip(own, model.trainable_variables))
    assert_close(model.get_weights(), descend([0]))
    if BACKEND == "tensorflow":
        assert len(twin.variables()) == len(twin.variables) > 0


@on()
def test_exclusions_from_weight_decay_are_kept():
    plain = keras.optimizers.SGD(0.1, weight_decay=1.0)
    plain.exclude_from_weight_decay(var_names=["bias"])
    model, zeros = linear(), tensors([np.zeros((3, 1)), [0]])
    hvd.DistributedOptimizer(plain).apply_gradients(zip(zeros, model.trainable_variables))
    assert_close(model.get_weights(), [START[0] * 0.9, START[1]])


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    """Keras cannot serialise it: it has no get_config(), and is not registered."""

    def __call__(self, step):
        cast = keras.ops.cast if KERAS_3 else keras.backend.cast
        return 0.1 * 0.5 ** cast(step, "float32")


@on()
@each_family
def test_a_schedule_and_an_optimizer_of_the_users_own(optimizers):
    class Own(optimizers.SGD):
        pass

    plain = Own(Halving())
    scaler = (keras.optimizers if KERAS_3 else keras.mixed_precision).LossScaleOptimizer
    expected = descend(range(4), rate=0.1 * 0.5 ** np.arange(4))
    for optimizer in (plain, scaler(plain)):
        model = linear(hvd.DistributedOptimizer(optimizer, op=hvd.Sum))
        fit(model)
        assert_close(model.get_weights(), expected)


@on()
def test_a_dropped_optimizer_frees_its_layers():
    layer = keras.layers.Dense(1)
    hvd.PartialDistributedOptimizer(keras.optimizers.SGD(), local_layers=[layer])
    reference = weakref.ref(layer)
    del layer
    for _ in range(3):  # The optimizer, its class, and the layer.
        gc.collect()
    assert reference() is None


@on()
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": hvd.Adasum}, "Average or hvd.Sum"),
        ({"backward_passes_per_step": 0}, "positive integer"),
        ({"gradient_predivide_factor": 0}, "must be positive"),
        ({"groups": -1}, "groups must be"),
        ({"local_layers": ["dense"]}, "must be a Keras layer"),
        ({"process_set": [0]}, "must be a ProcessSet"),
        ({"optimizer": "sgd"}, "expected a Keras optimizer"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        hvd.PartialDistributedOptimizer(**{"optimizer": keras.optimizers.SGD(), **options})


@on()
def test_collectives_take_plain_values():
    rank = hvd.rank()
    results = [
        hvd.allreduce(rank + 1.0),
        hvd.allreduce([rank, 2], op=hvd.Sum),
        hvd.allgather([rank + 5]),
        hvd.broadcast(np.float32(rank), 1),
        hvd.reducescatter([2.0 * rank, 4.0]),
    ]
    assert_close(values(results), [1.5, [1, 4], [5, 6], 1, [[1], [4]][rank]])
    with pytest.raises(RuntimeError, match="BroadcastGlobalVariablesCallback"):
        hvd.broadcast_global_variables(0)


if KERAS_3:

    @on()
    def test_keras_may_do_the_accumulation():
        plain = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
        with pytest.raises(ValueError, match="not both"):
            hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
        model = linear(hvd.DistributedOptimizer(plain, op=hvd.Sum))
        fit(model)
        assert_close(model.get_weights(), descend([[0, 1], [2, 3]], scale=0.5))

    @on()
    def test_the_scales_of_float8_training_take_the_maximum():
        model, optimizer = linear(), summing(backward_passes_per_step=2)
        model.weights[1].overwrite_with_gradient = True
        for scale in (5, 3):
            own = tensors([np.ones((3, 1)), [scale + hvd.rank()]])
            optimizer.apply(own, model.trainable_variables)
        assert_close(model.get_weights(), [START[0] - 0.4, [6]])

    @on()
    def test_an_optimizer_that_bypasses_apply_is_refused():
        class Shortcut(keras.optimizers.SGD):
            def stateless_apply(self, optimizer_variables, grads, trainable_variables):
                return trainable_variables, optimizer_variables

        with pytest.raises(TypeError, match=r"Shortcut.stateless_apply\(\) did not call"):
            hvd.DistributedOptimizer(Shortcut()).stateless_apply([], [], [])

    @on()
    def test_a_multi_optimizer_is_reduced_once():
        parts = {".*bias": keras.optimizers.SGD(0.1)}
        mapping = keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.1), parts)
        multi = keras.optimizers.MultiOptimizer(mapping)
        model = linear(hvd.DistributedOptimizer(multi, op=hvd.Sum, backward_passes_per_step=2))
        fit(model)
        assert_close(model.get_weights(), descend([[0, 1], [2, 3]]))

    @on("torch")
    @pytest.mark.parametrize("passes", [1, 2])
    @pytest.mark.filterwarnings("ignore:Gradients do not exist")
    def test_ranks_may_differ_in_the_gradients_that_they_have(passes):
        variables = [keras.Variable([1.0]) for _ in range(3)]
        plain = keras.optimizers.SGD(0.1, weight_decay=1.0)
        optimizer = hvd.DistributedOptimizer(plain, op=hvd.Sum, backward_passes_per_step=passes)
        optimizer.apply(tensors([None, [2], None] if hvd.rank() else [[1], None, None]), variables)
        if passes == 2:
            optimizer.apply([None] * 3, variables)
        assert_close(values(variables), [[0.8], [0.7], [1]])

    @on("torch")
    def test_gradients_that_pytorchs_module_has_summed_are_not_summed_again():
        import horovod.torch

        model, optimizer = linear(), summing()
        own = tensors(gradients(START, hvd.rank(), 0))
        optimizer.apply(horovod.torch.grouped_allreduce_(own, op=hvd.Sum), model.trainable_weights)
        assert_close(model.get_weights(), descend([0]))

    @on("torch", slow=["torch"])
    def test_fit_under_torch_compile():
        model = linear(summing(), jit_compile=True)
        fit(model)
        assert_close(model.get_weights(), descend(range(4)))

    @on("jax")
    def test_a_jitted_custom_loop():
        import jax

        model, optimizer = linear(), summing(backward_passes_per_step=2)
        optimizer.build(model.trainable_variables)

        def loss(weights, x, y):
            return ((model.stateless_call(weights, [], x)[0] - y) ** 2).mean()

        @jax.jit
        def step(weights, state, x, y):
            return optimizer.stateless_apply(state, jax.grad(loss)(weights, x, y), weights)

        state = [[each.value for each in part] for part in (model.weights, optimizer.variables)]
        for x, y in zip(*(np.split(part, 4) for part in data())):
            state = step(*state, x, y)
        assert_close(state[0], descend([[0, 1], [2, 3]]))
