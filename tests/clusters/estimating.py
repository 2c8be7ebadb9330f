"""What the estimators' tests share. It imports PySpark and PyArrow late: they may be missing."""

import importlib.util
import pickle
from pathlib import Path

import cloudpickle
import numpy as np
from support import require

import horovod


def require_packages():
    missing = [n for n in ("pyspark", "pyarrow", "pandas") if not importlib.util.find_spec(n)]
    require(not missing, f"{missing}, which scripts/test --all installs")


def backend(size=None):
    """One over the launcher, which is cheaper than Spark; without a size, this very process."""
    from horovod.spark.common.backend import Backend

    class Launcher(Backend):
        def run(self, fn, args=(), kwargs=None, env=None):
            if size is None:
                return [fn(*pickle.loads(cloudpickle.dumps(args)))]
            return horovod.run(fn, args, kwargs, num_proc=size)

        def num_processes(self):
            return size or 1

    return Launcher()


def write_parquet(folder, columns, files=None, **options):
    """`files` gives the number of rows in each."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table(
        {n: v.tolist() if isinstance(v, np.ndarray) else v for n, v in columns.items()}
    )
    folder = Path(str(folder).removeprefix("file://"))
    folder.mkdir(parents=True, exist_ok=True)
    start = 0
    for number, rows in enumerate(files or [len(table)]):
        pq.write_table(table.slice(start, rows), folder / f"{number}.parquet", **options)
        start += rows
    assert start == len(table)


def line(rows, seed=0):
    """Noisy points on y = 3a - 2b + 1."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 2))
    return {"x": x, "y": x @ [3, -2] + 1 + random.normal(size=rows) / 10}


def store_of(folder, train, validation=None, files=None, **options):
    from horovod.spark.common.store import Store

    store = Store.create(folder, **options)
    write_parquet(store.get_train_data_path(), train, files)
    if validation is not None:
        write_parquet(store.get_val_data_path(), validation)
    return store


def digits(spark):
    """The first 1500 images train, and the rest validate."""
    from pyspark.ml.linalg import Vectors
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    images = pixels / 16
    rows = [(i, Vectors.dense(images[i]), int(labels[i]), i >= 1500) for i in range(len(labels))]
    return spark.createDataFrame(rows, ["id", "image", "digit", "held_out"]), images, labels


def batches_of_rank(rank, size, rows, batch_size, count):
    """The indexes that a rank trains on without shuffling: its share, over and over."""
    share = np.arange(rows * rank // size, rows * (rank + 1) // size)
    return np.resize(share, (count, batch_size))
