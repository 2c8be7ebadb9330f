"""What the estimators of a released hvdrun stored opens whole.

For each framework the release fitted a linear model for two epochs on `line(32)`. It left its store
and both saved stages. `expected.json` has that model's predictions and history, and the predictions
after the release itself had resumed from the checkpoint for one more epoch, without shuffling.
"""

import importlib
import json
import shutil

import estimating
import pytest
from estimating import backend, line
from support import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("framework", ["Torch", "Keras"])
def test_data_checkpoint_and_stages_of_version_1(framework, spark, tmp_path, monkeypatch):
    estimating.require_packages()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # A worker in this process would set it.
    module = importlib.import_module(f"horovod.spark.{framework.lower()}")
    stored = tmp_path / "stored"
    shutil.copytree(ROOT / "tests/stored/v1/estimators" / framework.lower(), stored)
    expected = json.loads((stored / "expected.json").read_text())
    frame = spark.createDataFrame([(x,) for x in line(4, seed=1)["x"].tolist()], ["x"])

    def predictions(model):
        return [row.y__output for row in model.transform(frame).collect()]

    model = getattr(module, f"{framework}Model").load(str(stored / "model"))
    assert predictions(model) == pytest.approx(expected["predictions"])
    assert model.getHistory() == expected["history"]

    estimator = getattr(module, f"{framework}Estimator").load(str(stored / "estimator"))
    assert (estimator.getEpochs(), estimator.getRunId()) == (2, "run")
    estimator.setParams(store=stored / "store", backend=backend(), epochs=1)
    resumed = predictions(estimator.fit_on_parquet(dataset_idx=0))
    assert resumed == pytest.approx(expected["resumed"], rel=1e-5)
    assert resumed != pytest.approx(expected["predictions"], rel=1e-3)
