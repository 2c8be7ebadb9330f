"""Stores, and the reading of Parquet. None of this starts Spark."""

import collections
import dataclasses
import itertools
import pickle
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import estimating
import numpy as np
import pytest
from estimating import write_parquet

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def packages():
    estimating.require_packages()


def reader(folder, rank=0, size=1, batch_size=8, **options):
    from horovod.spark.common.datamodule import ParquetDataModule

    sizes = {"train_batch_size": batch_size, "val_batch_size": batch_size}
    url = str(folder)
    return ParquetDataModule(url, url, cur_shard=rank, shard_count=size, **sizes, **options)


def column(batches, name="id", count=None):
    return np.concatenate([batch[name] for batch in itertools.islice(batches, count)]).tolist()


def test_the_layout_of_a_store(tmp_path, monkeypatch):
    from horovod.spark.common.store import FilesystemStore, LocalStore, Store

    monkeypatch.chdir(tmp_path)
    store, url = Store.create("größe 1/"), f"file://{tmp_path}/größe 1"
    assert type(store) is FilesystemStore
    assert store.get_train_data_path() == f"{url}/intermediate_train_data"
    assert store.get_val_data_path(0) == f"{url}/intermediate_val_data.0"
    assert store.get_test_data_path(3) == f"{url}/intermediate_test_data.3"
    assert store.get_checkpoint_path("a") == store.get_run_path("a") == f"{url}/runs/a"
    assert store.get_logs_path("a") == f"{url}/runs/a/logs"
    assert store.get_localized_path(url) == f"{tmp_path}/größe 1"
    assert store.get_checkpoint_filename() == "checkpoint"
    for bad in ("", "..", "a/../../b", "/etc"):
        with pytest.raises(ValueError, match="run_id must name a folder inside"):
            store.get_run_path(bad)

    other = LocalStore("a", train_path="b", save_runs=False, checkpoint_filename="c")
    remote = pickle.loads(pickle.dumps(other.to_remote("run", 2)))
    assert remote.train_data_path == f"file://{tmp_path}/b.2"
    assert (remote.checkpoint_path, remote.logs_path) == (None, None)
    assert remote.checkpoint_filename == "c"
    with pytest.raises(ValueError, match="not on the store's file system"):
        LocalStore("a", runs_path="memory://runs")


def test_the_paths_of_hdfs_and_dbfs(monkeypatch):
    from horovod.spark.common.store import DBFSLocalStore, HDFSStore, Store

    for store, host, port, url in [
        (Store.create("hdfs://Name:8020/a"), "Name", 8020, "hdfs://Name:8020/a/runs"),
        (Store.create("hdfs:///a"), "default", 0, "hdfs:///a/runs"),
        (HDFSStore("/a", "other", 9000), "other", 9000, "hdfs:///a/runs"),
    ]:
        assert (store._connection["host"], store._connection["port"]) == (host, port)
        assert (store.get_runs_path(), store.get_localized_path(url)) == (url, "/a/runs")
    with pytest.raises(ValueError, match="expected hdfs://"):
        HDFSStore("s3://a/b")

    assert type(Store.create("/dbfs/x")) is not DBFSLocalStore
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "15.4")
    for path in ("dbfs:/x", "/dbfs/x", "file:/dbfs/x", "file:///dbfs/x"):
        store = Store.create(path)
        assert store.get_localized_path(store.get_runs_path()) == "/dbfs/x/runs"
        assert store.get_checkpoint_filename() == "checkpoint.tf"
    with pytest.raises(ValueError, match="not on DBFS"):
        DBFSLocalStore("/tmp/x")


@pytest.mark.parametrize("kind", ["file", "memory", "chained", "bucket"])
def test_files_in_any_store(kind, tmp_path):
    import bucket

    from horovod.spark.common.store import Store

    urls = {
        "file": tmp_path,
        "memory": f"memory:/{tmp_path}",
        "chained": f"simplecache::file://{tmp_path}",
    }
    store = bucket.store_on(tmp_path) if kind == "bucket" else Store.create(urls[kind])
    remote = store.to_remote("run", None)
    note = f"{remote.run_path}/note"
    assert not store.exists(note)
    store.write_text(note, "größe")
    assert store.read(note) == "größe".encode()
    assert store.get_full_path(store.get_localized_path(note)) == note
    with remote.get_local_output_dir() as folder:
        Path(folder, "logs").mkdir()
        for text in ("old", "newer"):
            for name in ("b.ckpt", "logs/a.ckpt"):
                Path(folder, name).write_text(text)
            remote.sync(folder)
    assert not Path(folder).exists()
    assert [store.read(path) for path in store.get_checkpoints("run")] == [b"newer"] * 2
    assert len(store.get_checkpoints("run", suffix="")) == 3
    assert not store.is_parquet_dataset(remote.run_path)
    assert not store.is_parquet_dataset(remote.train_data_path)


def test_a_failed_copy_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    from horovod.spark.common.store import Store

    def fill_the_disk(source, target):
        Path(target).write_text("ha")
        raise OSError("no space left")

    store = Store.create(tmp_path / "store")
    store.write_text(f"{store.get_run_path('a')}/checkpoint", "old")
    (tmp_path / "local").mkdir()
    (tmp_path / "local/checkpoint").write_text("half")
    monkeypatch.setattr(store.fs, "put_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        store.sync_fn("a")(tmp_path / "local")
    assert [store.read(path) for path in store.get_checkpoints("a", "")] == [b"old"]


def test_ranks_share_the_rows_evenly_whatever_the_files(tmp_path):
    from horovod.spark.common.store import Store

    write_parquet(tmp_path, {"id": np.arange(103)}, files=[1, 0, 97, 5], row_group_size=40)
    for ignored in ("_SUCCESS", ".0.parquet.crc", "_temporary/0.parquet"):
        (tmp_path / ignored).parent.mkdir(exist_ok=True)
        (tmp_path / ignored).write_text("not Parquet")
    assert Store.create(tmp_path).get_parquet_dataset(str(tmp_path)).read().num_rows == 103
    for size in (1, 2, 7, 103):
        shards = [column(reader(tmp_path, rank, size).val_data()) for rank in range(size)]
        assert list(itertools.chain(*shards)) == list(range(103))
        assert max(map(len, shards)) - min(map(len, shards)) <= 1
    few = reader(tmp_path, 1, 50, shuffle=False).train_data()
    assert column(few, count=2) == [2, 3] * 8


@pytest.mark.parametrize("cached", [False, True])
def test_each_pass_has_its_own_order_and_can_be_entered_anywhere(tmp_path, monkeypatch, cached):
    monkeypatch.setattr("horovod.spark.common._batches.WINDOW_BYTES", 1000)
    monkeypatch.setattr("horovod.spark.common._parquet.CHUNK_BYTES", 200)
    write_parquet(tmp_path, {"id": np.arange(800), "twice": np.arange(800) * 2}, row_group_size=30)

    def ids(count, **options):
        data = reader(tmp_path, 1, 2, inmemory_cache_all=cached, **options).train_data()
        batches = list(itertools.islice(data, count))
        assert all((batch["id"] * 2 == batch["twice"]).all() for batch in batches)
        return column(batches)

    rows = ids(100, random_seed=1)
    assert sorted(rows[:400]) == sorted(rows[400:]) == list(range(400, 800))
    assert rows[:400] != rows[400:]
    assert (np.diff(rows) == 1).mean() < 0.1
    assert ids(30, random_seed=1, start_row=371) == rows[371:611]
    assert ids(100, random_seed=2) != rows


@pytest.mark.parametrize("kind", ["number", "text", "one-hot", "rare"])
def test_files_that_are_sorted_by_label_are_recognised(tmp_path, kind):
    from horovod.spark.common import _parquet, _sorted
    from horovod.spark.common.store import Store

    classes = np.arange(3000) // (2960 if kind == "rare" else 1000)
    labels = {"text": classes.astype(str), "one-hot": np.eye(3)[classes]}.get(kind, classes)
    write_parquet(tmp_path, {"y": labels, "mixed": np.random.default_rng(0).permutation(labels)})
    dataset = _parquet.scan(Store.create(tmp_path).fs, str(tmp_path), None)
    assert _sorted.is_sorted_by(dataset, ["mixed", "y"])
    assert not _sorted.is_sorted_by(dataset, ["mixed"])


def test_sorted_files_that_are_larger_than_a_window_give_mixed_batches(tmp_path, monkeypatch):
    from horovod.spark.common import _parquet
    from horovod.spark.common.store import Store

    monkeypatch.setattr("horovod.spark.common._batches.WINDOW_BYTES", 8000)
    write_parquet(tmp_path, {"id": np.arange(12000)}, files=[11000, 1000])
    dataset = _parquet.scan(Store.create(tmp_path).fs, str(tmp_path), None)
    options = {"_datasets": {str(tmp_path): dataclasses.replace(dataset, is_sorted=True)}}
    shares = [
        column(reader(tmp_path, rank, 3, 100, random_seed=1, **options).train_data(), count=40)
        for rank in range(3)
    ]
    assert sorted(itertools.chain(*shares)) == list(range(12000))
    assert all(len(set(batch // 3000)) == 4 for batch in np.reshape(shares, (-1, 100)))
    resumed = reader(tmp_path, 1, 3, 100, random_seed=1, start_row=1234, **options)
    assert column(resumed.train_data(), count=2) == shares[1][1234:1434]


def test_a_cache_reads_the_files_once(tmp_path):
    write_parquet(tmp_path, {"id": np.arange(20)})
    module = reader(tmp_path, inmemory_cache_all=True)
    assert column(module.val_data()) == list(range(20))
    (tmp_path / "0.parquet").unlink()
    assert column(module.val_data()) == list(range(20))


def vectors(*rows):
    """As Spark writes them. A row is a list, or (size, indices, values)."""
    import pyarrow as pa

    kinds = [pa.int8(), pa.int32(), pa.list_(pa.int32()), pa.list_(pa.float64())]
    struct = pa.struct(zip(["type", "size", "indices", "values"], kinds))
    return pa.array([(1, None, None, r) if isinstance(r, list) else (0, *r) for r in rows], struct)


def test_the_types_of_columns(tmp_path):
    import pyarrow as pa

    columns = {
        "a.b": np.arange(12).reshape(3, 2, 2),
        "mixed": vectors((3, [0, 2], [1, 2]), [3, 4, 5], (3, [], [])),
        "fixed": pa.array([[1], [2], [3]], pa.list_(pa.float32(), 1)),
        "money": [Decimal("1.25")] * 3,
        "flag": [True, False, True],
        "text": pa.array(["x", "y", "x"]).dictionary_encode(),
    }
    write_parquet(tmp_path, columns)
    expected = {
        "a.b": columns["a.b"].tolist(),
        "mixed": [[1, 0, 2], [3, 4, 5], [0, 0, 0]],
        "fixed": [[1], [2], [3]],
        "money": [1.25] * 3,
        "flag": [True, False, True],
        "text": ["x", "y", "x"],
    }
    for options in ({}, {"transform_fn": lambda frame: frame}):
        for size in (1, 3):
            for name, values in expected.items():
                shards = [reader(tmp_path, rank, size, **options) for rank in range(size)]
                assert column(itertools.chain(*(s.val_data() for s in shards)), name) == values


def test_a_transformation_may_pad_and_drop_rows(tmp_path):
    def pad(frame):
        frame["words"] = [np.pad(words, (0, 3 - len(words))) for words in frame["words"]]
        return frame[frame["id"] > 0]

    write_parquet(tmp_path, {"id": [0, 1, 2], "words": [[1], [2, 3], [4, 5, 6]]})
    assert column(reader(tmp_path, transform_fn=pad).val_data(), "words") == [[2, 3, 0], [4, 5, 6]]
    with pytest.raises(ValueError, match=r"rank 0's share of .* gives no rows"):
        next(reader(tmp_path, 0, 3, transform_fn=pad).train_data())
    with pytest.raises(TypeError, match="must return a pandas DataFrame"):
        next(reader(tmp_path, transform_fn=lambda frame: None).train_data())


def test_bad_rows_are_named(tmp_path):
    for values, message in [
        ([1.0] * 50 + [None], "'x' has nulls"),
        ([[1.0]] * 50 + [[None]], "'x' has nulls"),
        ([[1.0]] * 50 + [[1.0, 2.0]], r"column 'x' differ in shape: \[.\] and \[.\]"),
        (vectors([1.0], (2, [], [])), "column 'x' differ in shape"),
    ]:
        for size in (1, 100):
            write_parquet(tmp_path, {"x": values}, row_group_size=size)
            with pytest.raises(ValueError, match=message):
                list(reader(tmp_path).val_data())
    with pytest.raises(ValueError, match=r"0.parquet: it lacks the columns \['y'\]"):
        reader(tmp_path, schema_fields=["x", "y"]).val_data()
    file = tmp_path / "0.parquet"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"cannot read the Parquet file .*0\.parquet"):
        reader(tmp_path).val_data()


READ_ONE_PASS = """
import collections
import itertools, sys
from horovod.spark.common.datamodule import ParquetDataModule

folder, rows = sys.argv[1], int(sys.argv[2])
batches = ParquetDataModule(folder, None, train_batch_size=64).train_data()
assert sum(batch["id"].sum() for batch in itertools.islice(batches, rows // 64)) == sum(range(rows))
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def test_memory_does_not_grow_with_the_data(tmp_path):
    """Each file is a single row group, the worst that another program can have written."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def peak_megabytes(rows):
        folder = tmp_path / str(rows)
        folder.mkdir()
        noise = np.random.default_rng(0).random(rows * 1024, np.float32)
        table = pa.table(
            {"id": np.arange(rows), "x": pa.FixedSizeListArray.from_arrays(noise, 1024)}
        )
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        pq.write_table(table, folder / "0.parquet", row_group_size=rows, **options)
        command = [sys.executable, "-c", READ_ONE_PASS, folder, str(rows)]
        peak = int(subprocess.check_output(command, timeout=200)) / 1024
        (folder / "0.parquet").unlink()
        print(f"{table.nbytes >> 20} MiB of rows: {peak:.0f} MiB resident at most")
        return peak

    small, large = peak_megabytes(1 << 16), peak_megabytes(1 << 18)  # 256 MiB and 1 GiB
    assert large < small + 100


def test_loaders_over_a_petastorm_reader():
    from horovod.spark.data_loaders import PytorchAsyncDataLoader, PytorchDataLoader

    Columns = collections.namedtuple("Columns", "id")
    chunks = [Columns(np.arange(start, start + 25)) for start in range(0, 100, 25)]
    limited = PytorchDataLoader(chunks, 10, 0, limit_step_per_epoch=5)
    assert [column(limited) for _ in range(3)] == [[*range(n, n + 50)] for n in (0, 50, 0)]
    shuffled = PytorchAsyncDataLoader(reader=chunks, batch_size=8, shuffling_queue_capacity=40)
    first, second = column(shuffled), column(shuffled)
    shuffled.close_async_loader()
    assert sorted(first) == sorted(second) == list(range(100)) and first != second


def test_a_fit_fails_if_another_application_has_replaced_its_files(tmp_path, monkeypatch):
    from horovod.spark.common import _staging
    from horovod.spark.common.store import Store

    class Frame:
        pass

    def write(frame, store, folders, options):
        write_parquet(folders[0], {"id": [1]})

    monkeypatch.setattr(_staging, "_write", write)
    frame, store = Frame(), Store.create(str(tmp_path))
    options = _staging.Options(("id",), None, 0, None, False, False)
    with _staging.staged(frame, store, options) as index:
        [file] = Path(store.get_localized_path(store.get_train_data_path(index))).iterdir()
    with pytest.raises(RuntimeError, match="its own store"), _staging.staged(frame, store, options):
        file.rename(file.with_name("other.parquet"))
