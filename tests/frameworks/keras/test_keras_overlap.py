"""Keras on PyTorch sends gradients during the backward pass, where ranks span hosts."""

import keras
import numpy as np
import pytest
from keras_reference import KERAS_3, agreement, assert_close, data, fit

import horovod.keras as hvd
from horovod.common import _submit
from horovod.common.exceptions import HorovodInternalError

__test__ = KERAS_3  # Keras 2 has no such back end.
pytestmark = pytest.mark.ranks("1+1 KERAS_BACKEND=torch")


@pytest.fixture
def events(monkeypatch):
    """What this rank does, in order: "bucket", "mask" or "whole", and what a Probe adds."""
    monkeypatch.setattr("horovod._buckets._SMALLEST_BUCKET", 1)
    seen, allreduce = [], _submit.allreduce

    def spy(backend, tensors, in_place, name, *arguments):
        if ".gradients" in (name or ""):
            seen.append("mask" if in_place else "bucket" if name[-1].isdigit() else "whole")
        return allreduce(backend, tensors, in_place, name, *arguments)

    monkeypatch.setattr(_submit, "allreduce", spy)
    return seen


class Probe(keras.layers.Layer):
    """Calls a function when the backward pass gets here."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        if x.requires_grad:
            x.register_hook(lambda _: self.function())
        return x


class Wrapped(keras.layers.Layer):
    """Lets a function decide how to call a layer."""

    def __init__(self, layer, how):
        super().__init__()
        self.layer, self.how = layer, how

    def build(self, shape):
        self.layer.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.how(self.layer, x)


def dense(width=3):
    return keras.layers.Dense(width, "tanh", use_bias=False)


def network(optimizer, middle=dense, probe=lambda: None, kind=keras.Sequential, **options):
    """Four layers, each of which is a bucket but for the last."""
    model = kind([keras.Input((3,)), dense(), Probe(probe), middle(), dense(), dense(1)])
    random = np.random.default_rng(0)
    model.set_weights([random.normal(size=each.shape) for each in model.weights])
    model.compile(optimizer, "mse", **options)
    return model


def summing(**options):
    return hvd.DistributedOptimizer(keras.optimizers.SGD(0.1), op=hvd.Sum, **options)


def steps_of(events):
    """The events up to each mask."""
    return [step.split() for step in " ".join(events).split("mask")[:-1]]


def check(events, train, tolerance=1e-5):
    """`train` returns a model, whose weights must not depend on buckets. Returns its steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("horovod._keras.on_torch._should_overlap", lambda _: False)
        expected = train().get_weights()
    assert "whole" in events and "bucket" not in events
    events.clear()
    assert_close(train().get_weights(), expected, tolerance)
    return steps_of(events)


def trained(model, steps=4):
    fit(model, steps=steps)
    return model


def probed(events, optimizer, **options):
    return network(optimizer, probe=lambda: events.append("pass"), **options)


# The pass has gone through all layers but the first when it reaches the probe.
EARLY = ["bucket", "bucket", "pass", "bucket"]
LATE = ["pass", "bucket", "bucket", "bucket"]


@pytest.mark.parametrize("steps_per_execution", [1, 3])
def test_buckets_leave_during_the_pass_from_the_second_step(events, steps_per_execution):
    def train():
        return trained(probed(events, summing(), steps_per_execution=steps_per_execution))

    assert check(events, train) == [LATE, EARLY, EARLY, EARLY]
    assert events[-1] == "mask"


@pytest.mark.ranks("2 KERAS_BACKEND=torch")
def test_the_cpus_of_one_host_reduce_once_after_the_pass(events):
    trained(probed(events, summing()), steps=2)
    assert events == ["pass", "whole"] * 2


def test_options_apply_to_each_bucket(events):
    def train():
        options = {"compression": hvd.Compression.fp16, "gradient_predivide_factor": 4}
        optimizer = keras.optimizers.SGD(0.1, clipnorm=0.1)
        model = network(hvd.DistributedOptimizer(optimizer, **options))
        model.optimizer.register_local_var(model.weights[1])
        assert agreement(trained(model).get_weights()) == [True, False, True, True]
        return model

    check(events, train)


def test_a_loss_scale_keeps_the_overlap_and_skips_an_overflow_everywhere(events):
    def train():
        model = probed(events, keras.optimizers.LossScaleOptimizer(summing()))
        x, y = data()
        y[4] += 1e38 * hvd.rank()
        fit(model, batches=(x, y))
        assert model.optimizer.dynamic_scale.value.item() == 2**14
        return model

    assert check(events, train) == [LATE, EARLY, EARLY, EARLY]


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("users", [[0], []], ids=["one rank", "no rank"])
def test_ranks_may_skip_a_layer(events, users):
    def middle():
        return Wrapped(dense(), lambda layer, x: layer(x) if hvd.rank() in users else x + 0)

    def train():
        optimizer = keras.optimizers.SGD(0.1, weight_decay=1.0)  # Tells None from zeros.
        return trained(network(hvd.DistributedOptimizer(optimizer), middle))

    check(events, train)


def test_a_gradient_that_grows_after_it_left_is_sent_again(events):
    from torch.utils.checkpoint import checkpoint

    def twice(layer, x):
        for _ in range(2):
            nested = hvd.rank() == 1 and x.requires_grad
            x = checkpoint(layer, x, use_reentrant=True) if nested else layer(x)
        return x

    check(events, lambda: trained(network(summing(), lambda: Wrapped(dense(), twice))))
    assert events[-2:] == ["mask", "bucket"]


def test_a_rank_may_repeat_a_step_whose_pass_raised(events):
    def train():
        failures = []

        def probe():
            if failures:
                raise failures.pop()

        model, (x, y) = network(summing(), probe=probe), data()
        for step in range(3):
            if step == 1 and hvd.rank() == 0:
                failures.append(MemoryError("too large a batch"))
                with pytest.raises(MemoryError):
                    model.train_on_batch(5 * x, y)
            model.train_on_batch(x, y)
        return model

    check(events, train)


def test_the_trained_variables_may_change_between_steps(events):
    def train():
        model = trained(network(summing()), steps=2)
        model.layers[2].trainable = False
        return trained(model, steps=3)

    check(events, train)


def test_a_pass_outside_fit_sends_nothing(events):
    model = trained(network(summing()))
    events.clear()
    model(data()[0]).sum().backward()
    assert events == []


def test_a_step_of_the_script_sees_its_own_gradients_and_may_change_them(events):
    class Clipping(keras.Sequential):
        def train_step(self, batch):
            self.zero_grad()
            (self(batch[0]) - batch[1]).square().mean().backward()
            gradients = [weight.value.grad for weight in self.trainable_weights]
            for gradient in gradients:
                gradient.data.clamp_(-0.01, 0.01)
            self.optimizer.apply(gradients, self.trainable_weights)
            return {}

    assert check(events, lambda: trained(probed(events, summing(), kind=Clipping))) == [LATE] * 4


def test_training_goes_on_after_a_reset_within_a_pass(events):
    def train():
        failures = []

        def probe():
            if failures:
                raise failures.pop()

        model = trained(network(summing(), probe=probe), steps=2)
        failures.append(HorovodInternalError("a peer is lost"))
        with pytest.raises(HorovodInternalError):
            fit(model)
        hvd.allgather_object(None)
        hvd.shutdown()
        hvd.init()
        return trained(model, steps=2)

    check(events, train)
