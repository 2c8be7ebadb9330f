"""What is particular to KerasEstimator. Only tests that need Spark start it."""

import functools
import json
import os
import shutil
import subprocess
import sys
import zipfile

import estimating
import numpy as np
import pytest
from estimating import backend, line, store_of

import horovod

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def keras(monkeypatch):
    estimating.require_packages()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # A worker in this process would set it.
    import keras

    keras.utils.set_random_seed(0)
    return keras


def linear(keras):
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])


def estimator(store, model, **options):
    import keras

    from horovod.spark.keras import KerasEstimator

    defaults = {
        "optimizer": keras.optimizers.SGD(0.05, momentum=0.5),
        "loss": "mse",
        "feature_cols": ["x"],
        "label_cols": ["y"],
        "backend": backend(),
        "verbose": 0,
    }
    return KerasEstimator(model=model, store=store, **{**defaults, **options})


def weights(model):
    model = model.getModel() if hasattr(model, "getModel") else model
    return np.concatenate([each.ravel() for each in model.get_weights()]).tolist()


def test_parameters(keras, tmp_path):
    store = store_of(tmp_path, line(8))
    for options, message in [
        ({"model": "a name"}, "must be a Keras model"),
        ({"optimizer": None}, "pass an `optimizer`"),
        ({"loss": None}, "pass a `loss`"),
        ({"checkpoint_callback": keras.callbacks.History()}, "must be a ModelCheckpoint"),
        ({"feature_cols": ["x", "y"]}, r"the model has 1 inputs for the columns \['x', 'y'\]"),
        ({"feature_cols": ["y"]}, r"'y' has 1 values in a row.* \[2\] of the model's input"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator(store, linear(keras)).setParams(**options).fit_on_parquet()


def test_two_ranks_follow_the_arithmetic(keras, tmp_path):
    """Uneven files, sample weights, a schedule, and one rank that wants to stop early."""

    class Impatient(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.model.stop_training = epoch == 2 and os.environ["HOROVOD_RANK"] == "1"

    def table(rows):
        return {**line(rows, rows), "w": np.random.default_rng(0).random(rows)}

    def errors(data, rows):
        inputs = np.c_[data["x"][rows], np.ones(len(data["y"][rows]))]
        return inputs, inputs @ expected - data["y"][rows]

    train, held_out, model = table(45), table(24), linear(keras)
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.9)
    trained = estimator(
        store_of(tmp_path, train, held_out, files=[44, 1]),
        model,
        backend=backend(2),
        optimizer=keras.optimizers.SGD(schedule),
        metrics=["mae"],
        sample_weight_col="w",
        validation="already split",
        callbacks=[Impatient()],
        shuffle=False,
        batch_size=8,
        val_batch_size=5,
        epochs=10,
    ).fit_on_parquet()

    expected, validation = np.array(weights(model)), []
    batches = np.hstack([estimating.batches_of_rank(rank, 2, 45, 8, 9) for rank in range(2)])
    for step, rows in enumerate(batches):
        inputs, error = errors(train, rows)
        expected -= 0.1 * 0.9**step * 2 * inputs.T @ (error * train["w"][rows]) / 16
        validation.append(np.abs(errors(held_out, slice(None))[1]).mean())
    assert weights(trained) == pytest.approx(expected, abs=1e-4)
    assert trained.getHistory()["val_mae"] == pytest.approx(validation[2::3], abs=1e-4)
    optimizer = trained.getModel().optimizer
    assert type(optimizer) is type(keras.optimizers.SGD())  # On PyTorch, that is a subclass.
    assert float(optimizer.learning_rate) == pytest.approx(0.05 * 0.9**9)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_the_other_back_ends_follow_it_too(name):
    """A process has one back end, so each gets a pytest of its own."""
    tests = [f"{__file__}::{test}" for test in OF_ALL_BACK_ENDS]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *tests]
    subprocess.run(command, env={**os.environ, "KERAS_BACKEND": name}, timeout=280, check=True)


OF_ALL_BACK_ENDS = [
    "test_two_ranks_follow_the_arithmetic",
    "test_an_interrupted_run_ends_as_if_it_had_not_been",
]


def power_cut(keras, in_epoch):
    def check(epoch, logs):
        if epoch == in_epoch:
            raise ArithmeticError("the power went out")

    return [keras.callbacks.LambdaCallback(on_epoch_begin=check)]


def test_an_interrupted_run_ends_as_if_it_had_not_been(keras, tmp_path):
    store, model = store_of(tmp_path, line(100)), linear(keras)

    def fit(run_id, model=model, **options):
        options = {"optimizer": keras.optimizers.Adam(0.1), "epochs": 4, **options}
        return estimator(store, model, run_id=run_id, **options).fit_on_parquet()

    whole = fit("whole", random_seed=5)
    with pytest.raises(ArithmeticError):
        fit("cut", random_seed=5, callbacks=power_cut(keras, 2))
    resumed = fit("cut", callbacks=power_cut(keras, 1))
    assert weights(resumed) == weights(whole) != weights(model)
    assert resumed.getHistory() == whole.getHistory()

    path = tmp_path / "runs/cut/checkpoint"
    alone = keras.models.load_model(str(shutil.copy(path, tmp_path / "copy.keras")))
    assert weights(alone) == weights(whole)
    with pytest.raises(ValueError, match="its optimizer is Adam, not SGD"):
        fit("cut", optimizer="sgd")
    with pytest.raises(ValueError, match=r"cannot resume from .* its weights have the shapes"):
        fit("cut", keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)]))
    with zipfile.ZipFile(path) as archive:
        record = json.loads(archive.read("hvdrun.json"))
    alone.save(str(tmp_path / "copy.keras"))
    shutil.copy(tmp_path / "copy.keras", path)
    with pytest.raises(ValueError, match="it has no format version"):
        fit("cut")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("hvdrun.json", json.dumps({**record, "format_version": 2}))
    with pytest.raises(ValueError, match="format version is 2"):
        fit("cut")


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_best_model_is_returned_even_after_an_interruption(keras, tmp_path, weights_only):
    from horovod.tensorflow.keras.callbacks import BestModelCheckpoint

    data, model = line(64), linear(keras)
    store = store_of(tmp_path, data, {**data, "y": -data["y"]})  # Learning only makes it worse.
    made = estimator(store, model, validation="split", shuffle=False)
    first_epoch = made.fit_on_parquet()
    selector = BestModelCheckpoint(save_weights_only=weights_only)
    made.setParams(epochs=4, run_id="best", checkpoint_callback=selector)
    with pytest.raises(ArithmeticError):
        made.fit_on_parquet({made.callbacks: power_cut(keras, 2)})
    best = made.fit_on_parquet()
    assert len(best.getHistory()["val_loss"]) == 4
    assert weights(best) == weights(first_epoch)


def test_the_users_own_classes_and_functions(keras, tmp_path):
    from horovod.spark.common.datamodule import DataModule

    class Subclassed(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            return self.dense(x)

    class Mine(DataModule):
        def train_data(self):
            import tensorflow as tf

            pair = (data["x"].astype("float32"), data["y"][:, None].astype("float32"))
            return tf.data.Dataset.from_tensor_slices(pair).batch(32)

        def val_data(self):
            raise AssertionError

    class Steady(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.05

        def get_config(self):
            return {}

    def power(truth, guess, exponent):
        return abs(truth - guess) ** exponent

    data, model = line(64), linear(keras)
    plain = estimator(store_of(tmp_path, data), model, shuffle=False, epochs=2)
    expected = weights(plain.fit_on_parquet())
    subclassed, compiled = Subclassed(), linear(keras)
    subclassed(data["x"])
    compiled.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse", metrics=["mae"])
    for other in (subclassed, compiled):
        other.set_weights(model.get_weights())
    for options in [
        {"model": subclassed},
        {"loss": lambda truth, guess: power(truth, guess, 2)},
        {"loss": functools.partial(power, exponent=2), "metrics": [keras.metrics.LogCoshError()]},
        {"data_module": Mine},
        {"optimizer": keras.optimizers.SGD(Steady(), momentum=0.5)},
        {"model": compiled, "optimizer": None, "loss": None},
    ]:
        trained = plain.copy().setParams(**options).fit_on_parquet()
        assert weights(trained) == pytest.approx(expected, abs=1e-5)
    assert len(trained.getHistory()["mae"]) == 2
    assert weights(compiled) == weights(model)


def test_a_worker_whose_gpu_is_hidden_does_not_quietly_use_the_cpu(keras, tmp_path, monkeypatch):
    monkeypatch.setenv("HVDRUN_SPARK_GPUS", '["3"]')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(ValueError, match="GPU is number 3, but CUDA_VISIBLE_DEVICES is '3'"):
        estimator(store_of(tmp_path, line(64)), linear(keras)).fit_on_parquet()


def digit_reader(keras):
    layers = [keras.layers.Flatten(), keras.layers.Dense(32, "tanh"), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((8, 8)), *layers])


def train_by_hand(initial, images, labels):
    import keras

    import horovod.tensorflow.keras as hvd

    hvd.init()
    model = digit_reader(keras)
    model.set_weights(initial)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.05 * hvd.size(), momentum=0.5))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    rows = estimating.batches_of_rank(hvd.rank(), hvd.size(), 1500, 16, 6 * 47).ravel()
    model.fit(images[rows].reshape(-1, 8, 8), labels[rows], 16, shuffle=False, verbose=0)
    return model.get_weights()


def test_digits_train_on_spark_as_under_the_launcher(keras, spark, tmp_path):
    frame, images, labels = estimating.digits(spark)
    model = digit_reader(keras)
    trained = estimator(
        tmp_path,
        model,
        backend=None,
        num_proc=2,
        feature_cols=["image"],
        label_cols=["digit"],
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        validation="held_out",
        batch_size=16,
        epochs=6,
        shuffle=False,
    ).fit(frame)
    initial = model.get_weights()
    model.set_weights(horovod.run(train_by_hand, (initial, images, labels), num_proc=2)[0])
    assert weights(trained) == pytest.approx(weights(model), abs=1e-4)
    assert float(trained.getModel().optimizer.learning_rate) == pytest.approx(0.05)

    rows = trained.transform(frame.coalesce(1)).orderBy("id").collect()
    scores = np.stack([row.digit__output.toArray() for row in rows])
    np.testing.assert_allclose(scores, model.predict_on_batch(images.reshape(-1, 8, 8)), atol=1e-2)
    accuracy = (scores.argmax(1) == labels)[1500:].mean()
    assert trained.getHistory()["val_accuracy"][-1] == pytest.approx(accuracy, abs=1e-3)
    assert accuracy > 0.85


def test_named_inputs_and_a_custom_layer_are_saved_and_loaded(keras, spark, tmp_path):
    from horovod.spark.keras import KerasEstimator, KerasModel

    class Doubling(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    both = Doubling()(keras.layers.Concatenate()([inputs["a"], inputs["b"]]))
    model = keras.Model(inputs, {name: keras.layers.Dense(1, name=name)(both) for name in "yz"})
    rows = [(a, b, a - b, round(10 * b)) for a, b in line(64)["x"].tolist()]
    frame = spark.createDataFrame(rows, list("abyz")).coalesce(1)
    made = estimator(None, model, feature_cols=["b", "a"], label_cols=["z", "y"], epochs=20)
    made.setLoss({"y": "mse", "z": "mse"}).save(str(tmp_path / "estimator"))
    loaded = KerasEstimator.load(str(tmp_path / "estimator"))
    trained = loaded.setParams(store=tmp_path / "store", backend=backend(), shuffle=False).fit(
        frame
    )
    trained.save(str(tmp_path / "model"))
    again = KerasModel.load(str(tmp_path / "model"))
    assert (again.getRunId(), again.getHistory()) == (trained.getRunId(), trained.getHistory())
    for row in again.transform(frame).collect():
        assert row.y__output == pytest.approx(row.y, abs=0.01)
        assert isinstance(row.z__output, int) and abs(row.z__output - row.z) <= 1
