"""Workers that test the kernel that scales and packs. The argument names the function to run."""

import ctypes
import itertools

import numpy as np
import standin_cuda as cuda
from gpu_api import AVERAGE, SUM, Tensor, run_scenario, storage_type

FLOATS = ["float16", "bfloat16", "float32", "float64"]
LARGEST = {"float16": 65504.0, "bfloat16": 255 * 2.0**120}
EPSILON = {"float16": 2**-10, "bfloat16": 2**-7}


def accesses_of(me, kind, inputs, outputs=None, **options):
    """The kernel's loads and stores for one operation: those of 16 bytes, and the others."""

    def totals():
        return np.array([cuda.counter("wide_accesses"), cuda.counter("narrow_accesses")])

    before = totals()
    me.submit(kind, inputs, outputs, **options).wait().release()
    return (totals() - before).tolist()


def packing_is_wide(me):
    """Each tensor has 5 times 16 bytes and one element, and is copied in and out."""
    me.check_sum()
    for dtype in ["uint8", *FLOATS]:
        count = 80 // storage_type(dtype).itemsize + 1
        op = SUM if dtype == "uint8" else AVERAGE
        tensors = [me.tensor(np.ones(count), dtype) for _ in range(7)]
        moves = 2 * len(tensors)
        assert accesses_of(me, "allreduce", tensors, reduce_op=op) == [10 * moves, 2 * moves], dtype

        # The second rank's rows start at an odd element, so they are packed one by one.
        rows = [me.tensor(np.ones((2, count)), dtype) for _ in tensors]
        wide, narrow = accesses_of(me, "reducescatter", rows, tensors, reduce_op=op)
        assert [wide, narrow] == [10 * moves, 2 * moves + 2 * count * len(rows)], dtype


def every_alignment(me):
    """One rank scales from and to every offset, and leaves the bytes around the output alone."""
    me.check_sum()
    for dtype in FLOATS:
        size = storage_type(dtype).itemsize
        per_vector = 16 // size
        data = np.arange(5 * per_vector) + 1.0
        source = me.tensor(data, dtype)
        counts = [1, per_vector, 3 * per_vector + 1]
        for start, to, count in itertools.product(range(per_vector), range(per_vector), counts):
            target = me.tensor(-data, dtype)
            inputs = [Tensor((count,), dtype, source.address + start * size)]
            outputs = [Tensor((count,), dtype, target.address + to * size)]
            accesses = accesses_of(me, "allreduce", inputs, outputs, prescale=0.5)
            expected = -data
            expected[to : to + count] = data[start : start + count] / 2
            case = (dtype, start, to, count)
            assert target.read(me.stream).tolist() == expected.tolist(), case
            vectors = max(count - -to % per_vector, 0) // per_vector if start == to else 0
            assert accesses == [2 * vectors, 2 * (count - vectors * per_vector)], case


def misaligned_vector(_):
    """The stand-in breaks the context, as a GPU does."""
    text = """.version 6.0 .target sm_50 .address_size 64
    .visible .entry load(.param .f64 address) {
      .reg .b32 %a, %b, %c, %d;
      .reg .b64 %source;
      ld.param.u64 %source, [address];
      ld.global.v4.b32 {%a, %b, %c, %d}, [%source];
    }"""
    cuda.use_device(1)
    kernel = cuda.make("cuModuleGetFunction", cuda.make("cuModuleLoadData", text.encode()), b"load")
    stream, memory = cuda.Stream(), cuda.allocate(64)
    for offset, result in [(16, 0), (8, 716)]:
        address = ctypes.c_uint64(memory + offset)
        parameters = ctypes.pointer(ctypes.pointer(address))
        cuda.cu("cuLaunchKernel", kernel, *[1] * 6, 0, stream.handle, parameters, 0)
        assert cuda.driver.cuStreamSynchronize(ctypes.c_void_p(stream.handle)) == result


def averages(me, mine, dtype, kinds, **scales):
    """Yields the average of `mine`, as rows of each kind of call and layout."""
    for kind, copies, rows in itertools.product(kinds, (1, 3), (me.size, me.size + 1)):
        inputs = [me.tensor([mine] * rows, dtype) for _ in range(copies)]
        outputs = [Tensor(tensor.shape, dtype) for tensor in inputs]
        operation = me.submit(kind, inputs, outputs, reduce_op=AVERAGE, **scales)
        for result in operation.read(me.stream):
            assert len(result) > 0
            yield result.astype(float)


def large_averages(me, joined="0"):
    """The last `joined` ranks contribute zeros."""
    active = me.size - int(joined)
    kinds = ["allreduce"] if active < me.size else ["allreduce", "reducescatter"]
    me.check_sum()
    for dtype, top in LARGEST.items() if me.rank < active else ():
        first = me.rank == 0
        mine = [top, -top, top / 2, top if me.rank < 2 else -top, np.inf if first else 1]
        mine += [-np.inf if first else top, np.nan if first else top]
        sums = [top * active, -top * active, top / 2 * active, top * (4 - active)]
        exact = np.array([*sums, np.inf, -np.inf, np.nan]) / me.size
        for pre, post in [(1, 1), (1 / 3, 3), (1 / 7, 7), (0.001, 1000), (4, 0.25), (-1, 1)]:
            for result in averages(me, mine, dtype, kinds, prescale=pre, postscale=post):
                np.testing.assert_allclose(
                    result,
                    np.broadcast_to(exact * pre * post, result.shape),
                    atol=2 * EPSILON[dtype] * top,
                    err_msg=f"{dtype} {pre} {post}",
                )
        # GradScaler must see an average that does not fit.
        for scales in ({"prescale": 2}, {"postscale": 2}):
            for result in averages(me, [top, -top, 0], dtype, kinds, **scales):
                assert (result == [np.inf, -np.inf, 0]).all(), (dtype, scales, result)
        total = me.submit("allreduce", [me.tensor([top], dtype)]).read(me.stream)
        assert total[0].tolist() == [np.inf]
    me.join(me.device)


def small_averages(me):
    """What docs/guides/gpu.md says of four ranks."""
    every_bit = 1 + 2**-10
    mine = [every_bit * 2**-12, every_bit * 2**-13, 3 * 2**-24, 2**-23]
    for result in averages(me, mine, "float16", ["allreduce", "reducescatter"]):
        assert (result == [mine[0], 2**-13, 2**-22, 0]).all(), result
    tensors = [me.tensor(mine, "float16")]
    assert me.submit("allreduce", tensors, postscale=1 / 4).read(me.stream)[0].tolist() == mine


def scaled_in_pieces(me):
    """A reducescatter that is scaled first, and larger than the workspace."""
    rows = 2**21 + 9
    data = np.arange(rows) % 251
    expected = np.array_split(data, me.size)[me.rank]
    inputs = [me.tensor(data * me.size * (me.rank == 1), "bfloat16")]
    outputs = [Tensor(expected.shape, "bfloat16")]
    (result,) = me.submit("reducescatter", inputs, outputs, reduce_op=AVERAGE).read(me.stream)
    np.testing.assert_array_equal(result, expected)


if __name__ == "__main__":
    run_scenario(globals())
