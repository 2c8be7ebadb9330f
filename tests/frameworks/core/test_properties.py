"""Seeded random operations, compared with NumPy.

Every rank draws the same cases, with the inputs of all ranks, and so knows the answers.
HVDRUN_TEST_SEED selects other cases.
"""

import contextlib
import os
import random
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import numpy_reference

import horovod.numpy as hvd

pytestmark = pytest.mark.ranks("1", "2", "3", "1+1", "2+1", "1+3+1", "1+1+1")

FIRST_SEED = int(os.environ.get("HVDRUN_TEST_SEED", "0"))
SEEDS = [
    *range(FIRST_SEED, FIRST_SEED + 2),
    *(pytest.param(FIRST_SEED + n, marks=pytest.mark.slow) for n in range(2, 20)),
]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float32", "float64", "complex64", "complex128"]
OPS = {
    "b": [hvd.Sum, hvd.Min, hvd.Max, hvd.Product],
    "i": [hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product],
    "f": [hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product, hvd.Adasum],
    "c": [hvd.Average, hvd.Sum, hvd.Product],
}
OPS["u"] = OPS["i"]


class Case:
    """One operation. Subclasses set `function`, `arguments`, `options` and `expected`."""

    exact = True
    replicated = True  # All members get the same result.

    def __init__(self, seed, name, process_set):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = np.dtype(self.random.choice(DTYPES))
        self.size, self.place = process_set.size(), process_set.rank()
        self.members = process_set.ranks
        self.options = {"name": name, "process_set": process_set}
        self.grouped = self.random.random() < 0.3
        self.in_place = False
        self.draw()

    def __str__(self):
        shapes = [array.shape for array in self.inputs]
        return f"{self.function} of {self.dtype}{shapes} with {self.options}"

    def rows(self):
        return self.random.choice([0, 1, 2, 3, 7, 64, self.random.randrange(40_000)])

    def trailing(self):
        return tuple(
            self.random.choices([0, 1, 2, 3, 5], [1, 4, 4, 4, 4], k=self.random.randrange(3))
        )

    def shape(self):
        return () if self.random.random() < 0.1 else (self.rows(), *self.trailing())

    def array(self, shape, small=False):
        if self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype)
            low, high = (max(limits.min, -5), 5) if small else (limits.min, limits.max)
            return self.numbers.integers(low, high, shape, self.dtype, endpoint=True)
        real, imaginary = self.numbers.uniform(-1, 1, (2, *shape))
        by_kind = {"b": real > 0, "f": real, "c": real + 1j * imaginary}
        return np.asarray(by_kind[self.dtype.kind], self.dtype)

    def count(self):
        return self.random.randint(1, 4) if self.grouped else 1

    def reduction(self, ops, shapes):
        op, scales = self.random.choice(ops), (1, 1)
        scalable = self.dtype.kind in "fc" or (self.dtype.kind != "b" and op == hvd.Sum)
        if scalable and self.random.random() < 0.3:
            scales = self.random.choice([(0.5, 1), (1, 1.5), (1.5, 0.75)])
        self.options.update(op=op, prescale_factor=scales[0], postscale_factor=scales[1])
        self.exact = self.dtype.kind not in "fc"
        inputs = [[self.array(shape, scales != (1, 1)) for _ in self.members] for shape in shapes]
        self.inputs = [arrays[self.place] for arrays in inputs]
        return [numpy_reference.reduce(arrays, op, *scales) for arrays in inputs]

    def call(self, asynchronous, scatter):
        """`scatter` lays this rank's inputs out backwards in memory."""
        self.sent = [np.array(x.T, order="C").T if scatter else x.copy() for x in self.inputs]
        name = "grouped_" * self.grouped + self.function + "_async" * asynchronous
        function = getattr(hvd, name + "_" * self.in_place)
        return function(self.sent if self.grouped else self.sent[0], **self.options)

    def check(self, outcome):
        results = list(outcome) if self.grouped else [outcome]
        assert len(results) == len(self.expected), str(self)
        for result, expected, sent, original in zip(results, self.expected, self.sent, self.inputs):
            assert (result.dtype, result.shape) == (self.dtype, np.shape(expected)), str(self)
            if self.exact:
                assert np.array_equal(result, expected), str(self)
            else:
                tolerance = 8 * self.size * float(np.finfo(self.dtype).eps)
                np.testing.assert_allclose(
                    result, expected, tolerance, tolerance, err_msg=str(self)
                )
            assert result is sent if self.in_place else np.array_equal(sent, original), str(self)
        return zlib.crc32(b"".join(x.tobytes() for x in results)) if self.replicated else 0


class Allreduce(Case):
    function = "allreduce"

    def draw(self):
        whole_job = self.options["process_set"] is hvd.global_process_set
        ops = [op for op in OPS[self.dtype.kind] if whole_job or op != hvd.Adasum]
        self.in_place = self.random.random() < 0.5
        self.expected = self.reduction(ops, [self.shape() for _ in range(self.count())])


class Reducescatter(Case):
    function = "reducescatter"
    replicated = False

    def draw(self):
        ops = [op for op in OPS[self.dtype.kind] if op in (hvd.Sum, hvd.Average)]
        totals = self.reduction(ops, [(self.rows(), *self.trailing()) for _ in range(self.count())])
        self.expected = [np.array_split(total, self.size)[self.place] for total in totals]


class Broadcast(Case):
    function = "broadcast"

    def draw(self):
        self.grouped, self.in_place = False, self.random.random() < 0.5
        root, shape = self.random.randrange(self.size), self.shape()
        arrays = [self.array(shape) for _ in self.members]
        self.options["root_rank"] = self.members[root]
        self.inputs, self.expected = [arrays[self.place]], [arrays[root]]


class Allgather(Case):
    function = "allgather"

    def draw(self):
        self.inputs, self.expected = [], []
        for _ in range(self.count()):
            trailing, even = self.trailing(), self.random.choice([None, self.rows()])
            arrays = [self.array((even or self.rows(), *trailing)) for _ in self.members]
            self.inputs.append(arrays[self.place])
            self.expected.append(np.concatenate(arrays))


class Alltoall(Case):
    function = "alltoall"
    replicated = False

    def draw(self):
        self.grouped, trailing, even = False, self.trailing(), self.random.random() < 0.3
        rows = self.rows() // self.size
        table = [
            [rows if even else self.rows() // self.size for _ in self.members] for _ in self.members
        ]
        surplus = 0 if even else self.random.randrange(3)
        arrays = [self.array((sum(splits) + surplus, *trailing)) for splits in table]
        self.options["splits"] = None if even else table[self.place]
        self.received = [splits[self.place] for splits in table]
        blocks = [np.split(x, np.cumsum(splits))[self.place] for x, splits in zip(arrays, table)]
        self.inputs, self.expected = [arrays[self.place]], [np.concatenate(blocks)]

    def check(self, outcome):
        if isinstance(outcome, tuple):
            outcome, received = outcome
            assert (received.dtype, received.tolist()) == (np.int32, self.received), str(self)
        else:
            assert self.options["splits"] is None, str(self)
        return super().check(outcome)


def draw_cases(seed, count, process_sets):
    shared, cases = random.Random(seed), []
    for number in range(count):
        kind = shared.choice([Allreduce] * 3 + [Reducescatter, Broadcast, Allgather, Alltoall])
        process_set, case_seed = shared.choice(process_sets), shared.getrandbits(32)
        if process_set.included():
            cases.append(kind(case_seed, f"seed{seed}.case{number}", process_set))
    return cases


def run_shuffled(cases, seed):
    """Submits and then waits, each in an order of this rank's own."""
    local = random.Random(f"{seed} {hvd.rank()}")
    started = [(c, c.call(True, local.random() < 0.2)) for c in local.sample(cases, len(cases))]
    local.shuffle(started)
    return {case.options["name"]: case.check(hvd.synchronize(handle)) for case, handle in started}


def assert_same_bits_everywhere(checksums):
    for theirs in hvd.allgather_object(checksums):
        assert [
            name for name in checksums if theirs.get(name, checksums[name]) != checksums[name]
        ] == []


@contextlib.contextmanager
def random_process_sets(seed):
    hvd.init(process_sets="dynamic")
    shared, ranks = random.Random(seed), range(hvd.size())
    chosen = {tuple(sorted(shared.sample(ranks, shared.randint(1, len(ranks))))) for _ in range(4)}
    added = [hvd.add_process_set(members) for members in sorted(chosen - {tuple(ranks)})]
    yield [hvd.global_process_set, *added]
    for process_set in added:
        hvd.remove_process_set(process_set)


@pytest.mark.parametrize("seed", SEEDS)
def test_blocking_and_fused_operations_give_the_same_bits(seed):
    cases = draw_cases(seed, 80, [hvd.global_process_set])
    one_by_one = {case.options["name"]: case.check(case.call(False, False)) for case in cases}
    assert run_shuffled(cases, seed) == one_by_one
    assert_same_bits_everywhere(one_by_one)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_order_on_threads_and_process_sets(seed):
    with random_process_sets(seed) as process_sets, ThreadPoolExecutor(3) as pool:
        cases = draw_cases(1000 + seed, 120, process_sets)
        random.Random(hvd.rank()).shuffle(cases)
        parts = list(pool.map(run_shuffled, [cases[i::3] for i in range(3)], range(3)))
    assert_same_bits_everywhere({name: bits for part in parts for name, bits in part.items()})


@pytest.mark.parametrize("seed", SEEDS)
def test_a_blocking_thread_for_each_process_set(seed):
    def run_in_order(process_set):
        cases = draw_cases(2000 + seed, 20, [process_set])
        prefix = process_set.process_set_id
        return {(prefix, c.options["name"]): c.check(c.call(False, True)) for c in cases}

    with random_process_sets(seed) as process_sets, ThreadPoolExecutor(5) as pool:
        parts = list(pool.map(run_in_order, process_sets))
    assert_same_bits_everywhere({name: bits for part in parts for name, bits in part.items()})


@pytest.mark.slow
@pytest.mark.ranks("2", "1+1")
def test_more_than_two_to_the_31_elements():
    count, rank = 2**31 + 12345, hvd.rank()
    probes = [0, 2**30, 2**31 - 1, 2**31, count - 1]
    array = np.full(count, rank + 1, np.uint8)
    array[probes] += np.arange(5, dtype=np.uint8)

    def check(result, usual, at_probes):
        assert len(result) == count and result[probes].tolist() == at_probes
        assert result.sum(dtype=np.int64) == usual * (count - 5) + sum(at_probes)

    check(hvd.broadcast(array, 1), 2, [2, 3, 4, 5, 6])
    check(hvd.allgather(array[: count - 1] if rank == 0 else array[-1:]), 1, [1, 2, 3, 4, 6])
    share = hvd.reducescatter(array, op=hvd.Sum)
    assert (len(share), share[-1]) == [(count // 2 + 1, 3), (count // 2, 11)][rank]
    del share
    check(hvd.allreduce_(array, op=hvd.Sum), 3, [3, 5, 7, 9, 11])
    received, _ = hvd.alltoall(array.reshape(1, -1), [rank, 1 - rank])
    check(received[0], 3, [3, 5, 7, 9, 11])


@pytest.mark.parametrize("count", [1, 1000, 300_000])
def test_a_float16_average_is_right_over_the_whole_range_on_every_route(count):
    size = hvd.size()
    for value in (65504, 60000, -65504, 1, 2.0**-14, 2.0**-21):
        array = np.full(count * size, value, np.float16)
        results = [
            hvd.allreduce(array),
            hvd.allreduce(array, op=hvd.Sum, postscale_factor=1 / size),
            hvd.reducescatter(array),
        ]
        for result in results:
            np.testing.assert_allclose(result, value, 2**-9, 2**-23)
    # A loss scaler needs to see a true overflow.
    assert hvd.allreduce(np.float16([np.inf if hvd.rank() == 0 else 1])) == np.inf
    assert hvd.allreduce(np.float16([60000]), postscale_factor=1.5) == np.inf


@pytest.mark.parametrize("count", [3, 300_000])
@pytest.mark.parametrize("tied_on", ["all ranks", "rank 0"])
def test_a_group_may_have_one_tensor_twice(count, tied_on):
    for op, expected in ((hvd.Sum, sum(range(hvd.size()))), (hvd.Average, (hvd.size() - 1) / 2)):
        first, other = np.full(count, float(hvd.rank())), np.full(333, float(hvd.rank()))
        again = first if tied_on == "all ranks" or hvd.rank() == 0 else first.copy()
        group = hvd.grouped_allreduce_([first, other, again, first[:]], op=op)
        assert all(np.allclose(array, expected) for array in group)


def test_other_overlaps_are_refused_before_anything_is_sent():
    array = np.full(100, float(hvd.rank()))
    with pytest.raises(ValueError, match=r"tensors 1 and 3 of .* overlap"):
        hvd.grouped_allreduce_([array[:60], np.ones(3), array[50:]])
    handle = hvd.allreduce_async_(array, name="first", op=hvd.Sum)
    hvd.barrier()  # It may well have ended by now, which must make no difference.
    for call in (hvd.allreduce_async_, hvd.allreduce, hvd.allgather_async):
        with pytest.raises(ValueError, match=r"shares memory with 'allreduce\.first'"):
            call(array[99:])
    total = sum(range(hvd.size()))
    assert (hvd.synchronize(handle) == total).all()

    handles = [hvd.allreduce_async(array), hvd.allreduce_async(array[1:])]
    with pytest.raises(ValueError, match="shares memory"):
        hvd.allreduce_(array)
    assert all(np.allclose(hvd.synchronize(handle), total) for handle in handles)
    array = np.full(300_000, hvd.rank() + 1)
    handles = [hvd.broadcast_async_(array, 0) for _ in range(2)]
    assert all((hvd.synchronize(handle) == 1).all() for handle in handles)
