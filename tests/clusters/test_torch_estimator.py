"""TorchEstimator, and all that the estimators share. Only tests that need Spark start it."""

import copy
import json
import os
import re
import runpy
from pathlib import Path

import estimating
import numpy as np
import pytest
import torch
from estimating import backend, line, store_of
from support import ROOT
from torch import nn
from torch.nn import functional

import horovod

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def packages():
    estimating.require_packages()


def estimator(store, model=None, **options):
    from horovod.spark.torch import TorchEstimator

    torch.manual_seed(0)
    model = model or nn.Linear(2, 1)
    defaults = {
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5),
        "loss": functional.mse_loss,
        "feature_cols": ["x"],
        "label_cols": ["y"],
        "backend": backend(),
        "verbose": 0,
    }
    return TorchEstimator(model=model, store=store, **{**defaults, **options})


def weights(model):
    model = model.getModel() if hasattr(model, "getModel") else model
    return torch.cat([param.detach().flatten() for param in model.parameters()]).tolist()


def floats(values):
    return torch.tensor(values, dtype=torch.float32)


def files(store, index=0):
    return sorted(Path(store.get_localized_path(store.get_train_data_path(index))).iterdir())


def frame_of(spark, columns):
    return spark.createDataFrame(zip(*(v.tolist() for v in columns.values())), list(columns))


def test_parameters(tmp_path):
    from horovod.spark.torch import TorchEstimator, TorchModel

    made = TorchEstimator(batch_size=7, reader_pool_type="process", train_reader_num_workers=9)
    assert (made.getBatchSize(), made.getTrainReaderNumWorker(), made.getEpochs()) == (7, 9, 1)
    assert made.setInMemoryCacheAll(True).setValReaderNumWorker(0).getInMemoryCacheAll()
    assert made.setParams(batch_size=None).getBatchSize() == 32
    assert made.copy({made.epochs: 3}).getEpochs() == 3 and made.getEpochs() == 1
    assert "batch_size: rows in a step, on each worker (default: 32" in made.explainParams()
    made.getMetrics().append(print)
    assert TorchEstimator().getMetrics() == []
    assert TorchModel().setLabelColoumns(["a"]).getOutputCols() == ["a__output"]
    with pytest.warns(FutureWarning, match="shuffle_buffer_size is deprecated"):
        assert made.setShufflingBufferSize(5).getShufflingBufferSize() == 5
    for options, error, message in [
        ({"batchsize": 1}, TypeError, "no parameter 'batchsize'"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"epochs": 1.5}, TypeError, "epochs must be an integer"),
        ({"validation": 1}, ValueError, "validation must be a column's name or a fraction"),
        ({"input_shapes": [-1, 2]}, TypeError, "a shape for each column"),
        ({"reader_pool_type": "fiber"}, ValueError, "reader_pool_type must be one of"),
        ({"transformation_removed_fields": ["a"]}, NotImplementedError, "transformation_fn"),
        ({"transformation_edit_fields": [("a",)]}, NotImplementedError, "transformation_fn"),
    ]:
        with pytest.raises(error, match=message):
            TorchEstimator(**options)

    store = store_of(tmp_path, {**line(3), "name": list("abc")})
    for options, message in [
        ({"feature_cols": None}, "needs the parameter `feature_cols`"),
        ({"num_proc": 2}, "`num_proc` or `backend`, not both"),
        ({"loss_constructors": [nn.MSELoss]}, "either `loss` or `loss_constructors`"),
        ({"loss_weights": [1, 2]}, "loss_weights has 2 entries, but label_cols has 1"),
        ({"metrics": [[print, print]]}, "has 2 entries for 1 labels"),
        ({"label_cols": ["z"]}, r"lacks the columns \['z'\]"),
        ({"label_cols": ["name"]}, "'name' does not hold numbers"),
        ({"input_shapes": [[-1, 3]]}, r"'x' has 2 values in a row.* \[-1, 3\] of input_shapes"),
        ({"label_shapes": [[-1, 3]]}, "'y' has 1 values in a row.* of label_shapes"),
        ({"sample_weight_col": "x"}, "one number for each row"),
        ({"validation": 0.5}, "the validation set is empty"),
        ({"backend": backend(4)}, r"fewer rows \(3\) than there are workers \(4\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator(store, **options).fit_on_parquet()


def test_uneven_files_weights_and_two_labels_give_what_one_process_computes(tmp_path):
    class Two(nn.Linear):
        def forward(self, x, extra):
            return (super().forward(x) + extra).unbind(1)

    def table(rows, seed):
        columns, random = line(rows, seed), np.random.default_rng(seed)
        return {**columns, "z": -columns["y"], "e": random.random(rows), "w": random.random(rows)}

    def loss(model, data, rows):
        x, y, z, e, w = (floats(data[name][rows]) for name in "xyzew")
        first, second = model(x, e[:, None])
        return (0.25 * (first - y) ** 2 * w + 2 * (second - z).abs() * w).mean(), first - y

    train, held_out, model = table(101, 1), table(25, 2), Two(2, 2)
    trained = estimator(
        store_of(tmp_path, train, held_out, files=[1, 100]),
        model,
        backend=backend(3),
        feature_cols=["x", "e"],
        label_cols=["y", "z"],
        sample_weight_col="w",
        validation="already split",
        loss=[functional.mse_loss, nn.L1Loss()],
        loss_weights=[0.25, 2],
        metrics=[[lambda output, label: (output - label).abs().mean()]],
        shuffle=False,
        epochs=2,
        batch_size=4,
        train_steps_per_epoch=5,
        backward_passes_per_step=2,
    ).fit_on_parquet()

    optimizer = torch.optim.SGD(model.parameters(), lr=0.15, momentum=0.5)
    batches = np.hstack([estimating.batches_of_rank(rank, 3, 101, 4, 10) for rank in range(3)])
    for step in ([0, 1], [2, 3], [4], [5, 6], [7, 8], [9]):
        optimizer.zero_grad()
        loss(model, train, batches[step].flatten())[0].backward()
        optimizer.step()
    assert weights(trained) == pytest.approx(weights(model), abs=1e-5)
    assert trained.getOptimizer().param_groups[0]["lr"] == pytest.approx(0.05)
    assert trained.getOptimizer().param_groups[0]["params"][0] is trained.getModel().weight
    assert [epoch["epoch"] for epoch in trained.getHistory()] == [0, 1]
    measured, (expected, errors) = trained.getHistory()[1]["validation"], loss(model, held_out, ...)
    assert measured["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert measured["all_metrics"][0]["group_0_y"] == pytest.approx(
        errors.abs().mean().item(), 1e-4
    )


def failing_after(steps):
    calls = []

    def loss(output, label):
        calls.append(None)
        if len(calls) > steps:
            raise ArithmeticError("the power went out")
        return functional.mse_loss(output, label)

    return loss


def test_an_interrupted_run_ends_as_if_it_had_not_been(tmp_path):
    store = store_of(tmp_path, line(100))
    model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.Linear(8, 1))

    def fit(run_id, epochs=4, **options):
        return estimator(store, model, run_id=run_id, epochs=epochs, **options).fit_on_parquet()

    whole = fit("whole", random_seed=5)
    with pytest.raises(ArithmeticError):
        fit("cut", random_seed=5, loss=failing_after(7))
    path = tmp_path / "runs/cut/checkpoint"
    saved = torch.load(path)
    assert (saved["format_version"], saved["progress"]["epoch"]) == (1, 2)
    resumed = fit("cut", loss=failing_after(6))
    assert weights(resumed) == weights(whole) != weights(model)
    assert resumed.getHistory() == whole.getHistory()

    further = fit("cut", epochs=2)
    assert len(further.getHistory()) == 2
    assert weights(further) == weights(fit("longer", epochs=6, random_seed=5))

    torch.save({key: saved[key] for key in ("model", "optimizer")}, path)  # As Horovod's are.
    assert fit("cut", epochs=0).getModel()[0].bias.equal(saved["model"]["0.bias"])
    with pytest.raises(ValueError, match="its optimizer is SGD, not Adam"):
        fit("cut", optimizer=torch.optim.Adam(model.parameters()))
    with pytest.raises(ValueError, match=r"(?s)cannot resume from .*Missing key.*another run_id"):
        estimator(store, run_id="cut").fit_on_parquet()
    torch.save({**saved, "format_version": 2}, path)
    with pytest.raises(ValueError, match="format version is 2, and this hvdrun reads version 1"):
        fit("cut")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="cannot resume from"):
        fit("cut")
    assert path.stat().st_size == 100


def test_runs_are_apart_and_need_not_be_saved(tmp_path):
    made = estimator(store_of(tmp_path / "a", line(64)), random_seed=1)
    first, second = made.fit_on_parquet([{}, {}])
    assert weights(first) == weights(second)
    assert re.fullmatch(r"pytorch_\d+_\w+", first.getRunId())
    assert {first.getRunId(), second.getRunId()} == set(os.listdir(tmp_path / "a/runs"))
    made.fit_on_parquet({made.store: store_of(tmp_path / "b", line(64), save_runs=False)})
    assert not (tmp_path / "b/runs").exists()


def test_files_that_are_sorted_by_label_give_every_rank_mixed_batches(tmp_path):
    def loss(outputs, labels):
        assert 0 < labels.mean() < 1, "a batch has a single class"
        return functional.mse_loss(outputs, labels)

    store = store_of(tmp_path, {"x": line(256)["x"], "y": np.arange(256.0) // 128})
    made = estimator(store, backend=backend(2), loss=loss)
    history = made.setRandomSeed(1).setEpochs(3).fit_on_parquet().getHistory()
    assert history[-1]["train"]["loss"] == pytest.approx(0.25, abs=0.05)


def test_hooks_and_other_models(tmp_path):
    from horovod.spark.common.datamodule import DataModule

    store, data = store_of(tmp_path, line(64)), line(64)
    plain = estimator(store, shuffle=False, epochs=2)
    expected = weights(plain.fit_on_parquet())

    def step(model, optimizer, transform_outputs, loss_fn, inputs, labels, weights, passes, index):
        assert (weights, passes) == (None, 1) and index in (0, 1)
        optimizer.zero_grad()
        outputs, labels = transform_outputs(model(*inputs), labels)
        loss = loss_fn(outputs, labels, weights)
        (loss / 2).backward()
        optimizer.step()
        return outputs, loss

    class Mine(DataModule):
        def train_data(self):
            assert (self.steps_per_epoch_train, self.kwargs["continuous_cols"]) == (2, ["c"])
            return [{n: v[start : start + 32] for n, v in data.items()} for start in (0, 32)]

        def val_data(self):
            raise AssertionError

    doubled = torch.optim.SGD(nn.Linear(2, 1).parameters(), lr=0.1, momentum=0.5)
    for options in [
        {"train_minibatch_fn": step, "optimizer": doubled},
        {"loss": None, "loss_constructors": [nn.MSELoss]},
        {"data_module": Mine, "continuous_cols": ["c"]},
        {"model": getattr(torch.jit, "script", lambda same: same)(copy.deepcopy(plain.getModel()))},
        {"input_shapes": [[2]], "label_shapes": [[-1, 1]], "inmemory_cache_all": True},
    ]:
        assert weights(plain.copy().setParams(**options).fit_on_parquet()) == pytest.approx(
            expected
        )
    mirrored = plain.copy().setTransformationFn(lambda frame: frame.assign(y=-frame["y"]))
    assert weights(mirrored.setEpochs(30).fit_on_parquet()) == pytest.approx([-3, 2, -1], abs=0.1)


def train_by_hand(model, images, labels):
    import horovod.torch as hvd

    hvd.init()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05 * hvd.size(), momentum=0.5)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    for rows in estimating.batches_of_rank(hvd.rank(), hvd.size(), 1500, 16, 6 * 46):
        optimizer.zero_grad()
        output = model(floats(images[rows]).reshape(-1, 1, 8, 8))
        functional.cross_entropy(output, torch.tensor(labels[rows])).backward()
        optimizer.step()
    return model


def test_digits_train_on_spark_as_under_the_launcher(spark, tmp_path, capsys):
    import bucket

    frame, images, labels = estimating.digits(spark)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 10))
    spark.sparkContext.addPyFile(bucket.__file__)
    store = bucket.store_on(tmp_path)
    trained = estimator(
        store,
        model,
        backend=None,
        num_proc=2,
        feature_cols=["image"],
        label_cols=["digit"],
        input_shapes=[[-1, 1, 8, 8]],
        loss=nn.CrossEntropyLoss(),
        metrics=[[lambda output, label: (output.argmax(1) == label).float().mean()]],
        validation="held_out",
        batch_size=16,
        epochs=6,
        shuffle=False,
        run_id="digits",
        verbose=1,
    ).fit(frame)
    assert re.search(r"\[0\]<stdout>:Epoch 6/6: train/loss", capsys.readouterr().out)
    assert store.exists("bucket://team/digits/runs/digits/checkpoint")
    expected, _ = horovod.run(train_by_hand, (model, images, labels), num_proc=2)
    assert weights(trained) == pytest.approx(weights(expected), abs=1e-5)

    rows = trained.transform(frame).orderBy("id").collect()
    assert rows[0].__fields__ == [*frame.columns, "digit__output"]
    scores = np.stack([row.digit__output.toArray() for row in rows])
    direct = expected(floats(images).reshape(-1, 1, 8, 8)).detach()
    np.testing.assert_allclose(scores, direct, atol=1e-3)
    accuracy = (scores.argmax(1) == labels)[1500:].mean()
    [metrics] = trained.getHistory()[-1]["validation"]["all_metrics"]
    assert metrics["group_0_digit"] == pytest.approx(accuracy)
    assert accuracy > 0.85


def test_an_exception_reaches_the_driver_with_its_traceback(spark, tmp_path):
    def treacherous_loss(output, label):
        if os.environ["HOROVOD_RANK"] == "1":
            raise KeyError("no such class")
        return functional.mse_loss(output, label)

    made = estimator(store_of(tmp_path, line(64)), backend=None, num_proc=2, loss=treacherous_loss)
    with pytest.raises(RuntimeError, match=r"(?s)rank 1.*in treacherous_loss.*'no such class'"):
        made.fit_on_parquet()


def test_the_backends_environment(spark, monkeypatch):
    from horovod.spark.common.backend import SparkBackend

    def look(*names):
        return [os.environ.get(name) for name in names]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    monkeypatch.setenv("A", "driver")
    names = ("A", "B", "CUDA_VISIBLE_DEVICES")
    assert SparkBackend().num_processes() == 4
    assert SparkBackend(1).run(look, names, env={"B": "call"}) == [["driver", "call", None]]
    assert SparkBackend(1, {"B": "own"}).run(look, names) == [[None, "own", None]]


def test_a_random_split_is_written_once_and_reused(spark, tmp_path):
    import pyarrow.parquet as pq
    from pyspark.sql import functions as sql

    from horovod.spark.common.store import Store

    store = Store.create(tmp_path)
    frame = spark.range(400).select(
        sql.array("id", "id").alias("x"), sql.col("id").alias("y"), "id"
    )
    made = estimator(store, validation=0.25, partitions_per_process=3, epochs=0)
    made.fit(frame)
    train, held_out = (
        pq.read_table(tmp_path / f"intermediate_{n}_data.0") for n in ("train", "val")
    )
    assert train.column_names == ["x", "y"]
    assert sorted(train["y"].to_pylist() + held_out["y"].to_pylist()) == list(range(400))
    assert 60 < len(held_out) < 140
    assert abs(np.corrcoef(train["y"].to_numpy()[:100], np.arange(100))[0, 1]) < 0.5
    written = files(store)
    assert len(written) == 3
    made.fit(frame, {made.batch_size: 5})
    made.fit_on_parquet(dataset_idx=0)
    assert files(store) == written

    written[0].unlink()
    made.fit(frame)
    assert pq.read_table(tmp_path / "intermediate_train_data.0") == train
    # The source of a fit may be the very files that it replaces.
    made.setValidation(None).fit(spark.read.parquet(store.get_train_data_path(0)))
    assert pq.read_table(tmp_path / "intermediate_train_data.0").num_rows == len(train)
    assert not list((tmp_path / "intermediate_val_data.0").iterdir())


def test_bad_frames_are_refused_and_cost_no_data(spark, tmp_path):
    made = estimator(str(tmp_path), partitions_per_process=1, epochs=0)
    good = ([1.0, 2.0], 1.0, "no")
    made.fit(spark.createDataFrame([good], "x array<double>, y double, v string"))
    written = files(made.getStore())
    for last, options, message in [
        (good, {"label_cols": ["z"]}, "the DataFrame has no column 'z'"),
        (good, {"validation": "v"}, "'v' must hold booleans or numbers, not string"),
        (([1.0, 2.0], None, ""), {}, "column 'y' has nulls"),
        (([1.0], 1.0, ""), {"shuffle": False}, "column 'x' differ in shape"),
        (
            good,
            {"store": "memory://private"},
            "a store must be on a file system that they all share",
        ),
    ]:
        frame = spark.createDataFrame([good, last], "x array<double>, y double, v string")
        with pytest.raises(ValueError, match=message):
            made.copy().setParams(**options).fit(frame)
        assert files(made.getStore()) == written
    with pytest.raises(ValueError, match="the validation set is empty"):
        made.setValidation("none").fit(frame.withColumn("none", frame.y - 1))


def test_outputs_take_the_types_of_the_labels(spark, tmp_path):
    from pyspark.errors import PySparkException
    from pyspark.ml.linalg import DenseVector, Vectors
    from pyspark.sql import functions as sql

    from horovod.spark.torch import TorchModel

    class Copies(nn.Linear):
        def forward(self, x):
            return x[:, 0], x[:, 0], x[:, 0] - 2.5, x[:, :1], x, x, torch.full([len(x)], len(x))

    labels = ["int", "a.float", "flag", "vector", "array", "class", "rows"]
    cells = (1, 1.0, True, Vectors.dense([1]), [1, 2], 3, 0)
    inputs = [Vectors.sparse(2, {0: 2.75}), Vectors.dense([3.25, 1.0])] * 3
    frame = spark.createDataFrame([(x, *cells, {"k": "v"}) for x in inputs], ["x", *labels, "map"])
    made = estimator(tmp_path, Copies(1, 1), label_cols=labels, epochs=0, batch_size=4)
    trained = made.setCompressSparseCols(True).setPartitionsPerProcess(1).fit(frame)
    assert "indices" in spark.read.parquet(str(files(made.getStore())[0])).schema.simpleString()
    rows = trained.transform(frame.select("x", "map").coalesce(1)).collect()
    pair = DenseVector([2.75, 0])
    assert rows[0][1:] == ({"k": "v"}, 3, 2.75, False, DenseVector([2.75]), [3, 0], pair, 4)
    assert [type(cell) for cell in rows[1][2:5]] == [int, float, bool] and rows[1][4]
    assert [row.rows__output for row in rows] == [4, 4, 4, 4, 2, 2]

    by_hand = TorchModel(model=nn.Identity(), feature_columns=["x"], label_columns=["y"])
    assert by_hand.setOutputCols(["same"]).transform(frame).first().same == pair
    assert by_hand.transform(frame.limit(0)).count() == 0
    with pytest.raises(ValueError, match="'int' exists already"):
        by_hand.transform(frame, {by_hand.outputCols: ["int"]})
    with pytest.raises(PySparkException, match="column 'x' has nulls"):
        by_hand.transform(
            spark.range(2).select(sql.when(sql.col("id") < 1, 1.0).alias("x"))
        ).collect()


def test_pipelines_are_saved_and_loaded(spark, tmp_path):
    from pyspark.ml import Pipeline, PipelineModel
    from pyspark.ml.feature import VectorAssembler

    from horovod.spark.torch import TorchEstimator, TorchModel

    data = line(100)
    frame = frame_of(spark, {"a": data["x"][:, 0], "b": data["x"][:, 1], "y": data["y"]})
    made = estimator(tmp_path / "store", epochs=20, loss=lambda a, b: ((a - b) ** 2).mean())
    assembler = VectorAssembler(inputCols=["a", "b"], outputCol="x")
    Pipeline(stages=[assembler, made.setPartitionsPerProcess(2)]).save(str(tmp_path / "pipeline"))
    pipeline = Pipeline.load(str(tmp_path / "pipeline"))
    loaded = pipeline.getStages()[1]
    assert (type(loaded), loaded.uid, loaded.getEpochs()) == (TorchEstimator, made.uid, 20)
    assert (loaded.getStore(), loaded.getBackend()) == (None, None)
    loaded.setParams(store=made.getStore(), backend=backend())

    fitted = pipeline.fit(frame)
    fitted.save(str(tmp_path / "fitted"))
    again = PipelineModel.load(str(tmp_path / "fitted"))
    assert again.stages[1].getHistory() == fitted.stages[1].getHistory()
    predictions = [row.y__output for row in again.transform(frame).collect()]
    assert predictions == pytest.approx(data["y"], abs=0.5)

    [stage] = (tmp_path / "fitted/stages").glob("1_*")
    with pytest.raises(ValueError, match=r"cannot load a TorchEstimator .* it holds a TorchModel"):
        TorchEstimator.load(str(stage))
    with pytest.raises(TypeError, match="pickle"):
        again.stages[1].setHistory(i for i in "").write().overwrite().save(str(stage))
    [file] = (stage / "metadata").glob("part-*")
    file.with_name(f".{file.name}.crc").unlink()
    file.write_text(json.dumps({**json.loads(file.read_text()), "hvdrunFormatVersion": 2}))
    with pytest.raises(ValueError, match="format version is 2"):
        TorchModel.load(str(stage))


def test_cross_validation_fits_side_by_side(spark, tmp_path):
    from pyspark.ml.evaluation import RegressionEvaluator
    from pyspark.ml.tuning import TrainValidationSplit

    made = estimator(tmp_path, backend=backend(1), partitions_per_process=1)
    search = TrainValidationSplit(
        estimator=made,
        estimatorParamMaps=[{made.epochs: 1}, {made.epochs: 20}],
        evaluator=RegressionEvaluator(predictionCol="y__output", labelCol="y"),
        parallelism=2,
    ).fit(frame_of(spark, line(100)))
    assert search.validationMetrics[1] < 0.2 < search.validationMetrics[0]
    assert len(search.bestModel.getHistory()) == 20
    assert not (tmp_path / "intermediate_train_data.1").exists()


def test_the_example(spark, tmp_path, monkeypatch, capsys):
    script = ROOT / "examples/spark/estimator.py"
    monkeypatch.setattr("sys.argv", [script.name, "--store", str(tmp_path)])
    runpy.run_path(str(script), run_name="__main__")
    [percent] = re.findall(r"held-out accuracy: ([\d.]+)%", capsys.readouterr().out)
    assert float(percent) > 94
