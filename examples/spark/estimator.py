"""Trains a digit classifier on a DataFrame, as a stage of a Spark ML pipeline.

    spark-submit --master 'local[2]' estimator.py --store /tmp/digits
    spark-submit --master yarn estimator.py --store hdfs:///tmp/digits --framework keras

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998; CC BY 4.0): 1797 images of 8 by 8 pixels.
"""

from __future__ import annotations

import argparse
from typing import Any

from pyspark.ml import Pipeline
from pyspark.ml.feature import MaxAbsScaler
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession, functions
from sklearn.datasets import load_digits


def torch_estimator() -> Any:
    import torch
    from torch import nn

    from horovod.spark.torch import TorchEstimator

    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 36, 10))
    return TorchEstimator(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=0.003),
        loss=nn.CrossEntropyLoss(),
        input_shapes=[[-1, 1, 8, 8]],
    )


def keras_estimator() -> Any:
    import keras

    from horovod.spark.keras import KerasEstimator

    layers = [keras.layers.Conv2D(32, 3, activation="relu"), keras.layers.Flatten()]
    return KerasEstimator(
        model=keras.Sequential([keras.Input((8, 8, 1)), *layers, keras.layers.Dense(10)]),
        optimizer=keras.optimizers.Adam(0.003),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a digit classifier on Spark.")
    parser.add_argument("--store", required=True, help="a path or URL that all machines share")
    parser.add_argument("--framework", choices=["torch", "keras"], default="torch")
    parser.add_argument("--num-proc", type=int, default=2)
    parser.add_argument("--run-id", help="resumes the run of this name, if there is one")
    options = parser.parse_args()

    spark = SparkSession.builder.appName("digits").getOrCreate()
    rows = [(Vectors.dense(row), int(digit)) for row, digit in zip(*load_digits(return_X_y=True))]
    train, test = spark.createDataFrame(rows, ["pixels", "digit"]).randomSplit([0.8, 0.2], seed=0)

    estimator = torch_estimator() if options.framework == "torch" else keras_estimator()
    estimator.setParams(
        store=options.store,
        num_proc=options.num_proc,
        run_id=options.run_id,
        feature_cols=["image"],
        label_cols=["digit"],
        validation=0.1,
        epochs=10,
    )
    model = Pipeline(stages=[MaxAbsScaler(inputCol="pixels", outputCol="image"), estimator]).fit(
        train
    )

    scores = model.transform(test).select("digit", vector_to_array("digit__output").alias("scores"))
    correct = functions.expr("int(scores[digit] = array_max(scores))")
    print(f"held-out accuracy: {scores.select(functions.avg(correct)).first()[0]:.2%}")


if __name__ == "__main__":
    main()
