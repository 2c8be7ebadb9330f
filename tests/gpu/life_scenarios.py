"""Workers that test order, lifetimes and failures. The argument names the function to run."""

import contextlib
import ctypes
import os
import signal
import threading
import time

import numpy as np
import standin_cuda as cuda
from gpu_api import (
    ABORTED,
    AVERAGE,
    INVALID_ARGUMENT,
    MISMATCH,
    SYSTEM_ERROR,
    WAIT_FOLLOWS,
    Failure,
    Tensor,
    call,
    run_scenario,
)


def failure_of(action, *statuses):
    try:
        action()
    except Failure as failure:
        assert failure.status in (statuses or (ABORTED, SYSTEM_ERROR)), (failure.status, failure)
        return str(failure)
    raise AssertionError("it did not fail")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


# ---- Streams and lifetimes ----


def streams(me, *dtypes):
    """The host runs ahead of a stream that stands still, and events alone keep the order."""
    me.check_sum()
    consumer = cuda.Stream()
    for dtype in dtypes:
        release = me.stream.hold()
        tensors = [me.tensor([2 * me.rank + 1] * 5, dtype) for _ in range(3)]
        operation = me.submit("allreduce", tensors, reduce_op=AVERAGE).order_before(consumer)
        seen = Tensor((5,), dtype)
        consumer.copy(seen.address, tensors[0].address, seen.bytes)
        early = operation.ends_within(0.1)
        release()
        assert seen.read(consumer).tolist() == [me.size] * 5, "wrong numbers"
        assert not early


def result_memory(me):
    """A result in the runtime's memory lasts until a copy from it has run."""
    slow = cuda.Stream()
    first = me.submit("allgather", [me.tensor([1] * (me.rank + 1))]).wait()
    release = slow.hold()
    copy = first.copy_result(slow)
    first.release()
    for _ in range(5):
        me.submit("allgather", [me.tensor([2] * (me.rank + 1))]).wait().release()
    release()
    assert copy.read(slow).tolist() == [1, 1, 1], "wrong numbers"


def two_communicators(me):
    pair = me.add_process_set([0, 1])
    me.check_sum()
    operations = []
    if me.rank < 2:
        me.check_sum([0, 1], process_set=pair)
        operations.append(me.start_sum(1, process_set=pair))
        # The turn is taken when rank 0 has issued it.
        if me.rank == 0:
            operations[0].order_before(me.stream)
    me.barrier()
    operations.append(me.start_sum(1))
    results = [operation.wait().read(me.stream)[0][0] for operation in operations]
    assert results == [2, 3][-len(results) :]


def threads(me):
    """Each set has a thread of its own, and they race."""
    sets = [([0, 1, 2], 0)] + [(r, me.add_process_set(r)) for r in ([0, 1], [1, 2], [0, 2])]
    finished = []

    def work(ranks, number):
        cuda.use_device(me.device)
        for _ in range(40):
            me.check_sum(ranks, process_set=number)
        finished.append(number)

    mine = [threading.Thread(target=work, args=each) for each in sets if me.rank in each[0]]
    for thread in mine:
        thread.start()
    for thread in mine:
        thread.join()
    assert len(finished) == 3
    me.barrier()


def cycles(me):
    tensor = me.tensor([1, 2])
    me.stream.synchronize()

    def cycle():
        number = me.add_process_set([0, 1])
        for kind in ("allreduce", "allgather"):
            me.submit(kind, [tensor]).wait().release()
        me.submit("allreduce", [Tensor((2,), "int16", tensor.address)]).wait().release()
        if me.rank < 2:
            me.submit("allreduce", [tensor], process_set=number).release()
        me.barrier()
        call("remove_process_set", number)
        wait_until(lambda: cuda.counter("live_communicators") == 1)
        never = me.submit("allreduce", [tensor], name=f"only on {me.rank}")
        me.barrier()
        call("shutdown")
        failure_of(never.wait)
        never.release()
        assert cuda.counter("live_communicators") == 0
        assert cuda.counter("live_bytes") == own_bytes
        call("init", None)

    def thread_count():
        return len(os.listdir("/proc/self/task"))

    own_bytes = cuda.counter("live_bytes")
    cycle()
    threads_before, handles_before = thread_count(), cuda.counter("live_handles")
    for _ in range(10):
        cycle()
    wait_until(lambda: thread_count() <= threads_before)
    assert cuda.counter("live_handles") <= handles_before + 4


def leave_at_once(me):
    """Rank 0 leaves when its last operation is merely queued, while the others' GPUs are behind."""
    if me.rank > 0:
        me.stream.delay(0.3)
    operation = me.start_sum(1).order_before(me.stream)
    if me.rank > 0:
        assert operation.wait().read(me.stream)[0][0] == me.size
        print(failure_of(me.check_sum))


def leave_set_at_once(me):
    pair = me.add_process_set([0, 1])
    if me.rank == 2:
        print(failure_of(me.barrier))
        return
    if me.rank == 1:
        me.stream.delay(0.3)
    operation = me.start_sum(1, process_set=pair).order_before(me.stream)
    if me.rank == 1:
        assert operation.wait().read(me.stream)[0][0] == 2


def leave_an_idle_rank(me, path):
    """Rank 0's shutdown needs rank 1's communicator closed, though rank 1 calls nothing more."""
    me.check_sum()
    if me.rank == 0:
        call("shutdown")
        os.mkdir(path)
    wait_until(lambda: os.path.exists(path))


def leave_with_work_pending(me):
    """Whether an operation that nobody waited for runs is open, but it never gives nonsense."""
    for cycle in range(20):
        if cycle % 2:
            me.check_sum()
        operation = me.start_sum(1)
        call("shutdown")
        with contextlib.suppress(Failure):
            assert operation.read(me.stream)[0].tolist() == [me.size] * 3
        call("init", None)


def leave_a_gpu_behind(me):
    """Rank 0 cannot wait for ever, and rank 1 must not trust what comes of its abort."""
    me.check_sum()
    release = me.stream.hold() if me.rank == 1 else None
    operation = me.start_sum(1).order_before(me.stream)
    if release:
        threading.Timer(2.4, release).start()
        print(failure_of(operation.wait))


def forked_child(me):
    release = me.stream.hold()
    operation = me.start_sum(1).order_before(me.stream)
    tensor = operation.inputs[0]
    child = os.fork()
    if child == 0:
        refusal = failure_of(lambda: me.submit("allreduce", [tensor]))
        operation.release()
        call("shutdown")
        cuda.libc.exit(0 if "forked" in refusal else 1)
    assert os.waitpid(child, 0)[1] == 0
    release()
    assert operation.read(me.stream)[0][0] == me.size
    me.check_sum()


def misuse(me):
    def refusal(tensor, **options):
        return failure_of(
            lambda: me.submit("allreduce", [tensor], name="x", **options), INVALID_ARGUMENT
        )

    good = me.tensor([1, 2, 3])
    on_host = np.ones(3, np.float32)
    assert "allreduce.x is not GPU memory" in refusal(Tensor((3,), "float32", on_host.ctypes.data))
    assert "not aligned for float32" in refusal(Tensor((2,), "float32", good.address + 1))
    assert f"is on GPU {me.device}, although the operation is for GPU 3" in refusal(
        good, device=3, stream=None
    )
    assert "there is no GPU 9; this process sees 4" in refusal(good, device=9)
    cuda.driver.standin_set_capturing(ctypes.c_void_p(me.stream.handle), 1)
    assert "CUDA graph" in refusal(good)
    cuda.driver.standin_set_capturing(ctypes.c_void_p(me.stream.handle), 0)
    uneven = me.submit("allreduce", [me.tensor([1] * (me.rank + 1))])
    assert "shape" in failure_of(uneven.wait, MISMATCH)

    # The caller's context stays current, and null is the default stream of the operation's device.
    cuda.use_device(3)
    context = cuda.make("cuCtxGetCurrent")
    me.stream.synchronize()
    me.submit("allreduce", [good], stream=None).wait()
    assert cuda.make("cuCtxGetCurrent") == context
    cuda.use_device(me.device)
    assert good.read(me.stream).tolist() == [2, 4, 6]


def one_sum(me):
    me.check_sum(name="only")


# ---- Failures ----


def fault(me, name):
    """Rank 1 meets the fault. All ranks get an error, and can then start again."""
    pair = me.add_process_set([0, 1])
    if not name.startswith("init"):
        me.check_sum()
        if me.rank < 2:
            me.check_sum([0, 1], process_set=pair)
    tensor, other = me.tensor([1] * 8192), me.tensor([1] * 8192)
    release = me.stream.hold()
    me.barrier()
    if me.rank == 1:
        cuda.set_faults(name)

    def work():
        # Two communicators have kernels on the stream, so they must be aborted at the same time.
        kind = "allgather" if name == "out_of_memory" else "allreduce"
        operations.append(me.submit(kind, [tensor], name="doomed"))
        if name in ("network_error", "hang"):
            operations[0].order_before(me.stream)
            if me.rank < 2:
                me.submit("allreduce", [other], process_set=pair).order_before(me.stream)
            me.barrier()
        release()
        operations[0].wait()

    operations = []
    print(failure_of(work), flush=True)
    release()
    cuda.set_faults()
    # No kernel is left that could write to a buffer, and the program's own stream goes on.
    me.stream.write(tensor.address, np.full(8192, 7, np.float32))
    time.sleep(0.1)
    assert tensor.read(me.stream).tolist() == [7] * 8192
    failure_of(me.check_sum)
    me.restart()
    me.check_sum()


def broken_context(me):
    """A kernel of the program's own breaks rank 1's GPU while an operation waits for it."""
    me.check_sum()
    release = me.stream.hold()
    if me.rank == 1:
        cuda.cu("cuMemsetD32Async", 4096, 0, 1, me.stream.handle)
    operation = me.start_sum(name="doomed").order_before(me.stream)
    me.barrier()
    release()
    print(failure_of(operation.wait))


def dead_peer(me, when):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if when == "running":
        me.check_sum()
    if me.rank == 1:
        me.stream.hold()
    if me.rank == 1 or when == "connecting":
        cuda.set_faults("connect_hang" if when == "connecting" else "init_hang")
    operation = me.start_sum(name="doomed")
    if when == "running":
        operation.order_before(me.stream)
    me.barrier()
    if me.rank == 1:
        time.sleep(0.2)
        cuda.counter("close_sockets")
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    if when == "running":
        # As a program does that reads its loss. Only the abort can end this.
        me.stream.synchronize()
        failure_of(lambda: operation.order_before(me.stream))
    print(failure_of(operation.wait), flush=True)


def unaware(me):
    """As a program does that reads its last result, saves it and leaves."""
    me.check_sum()
    call("check_results", ctypes.c_double(60))
    release = me.stream.hold()
    me.start_sum().order_before(me.stream)
    me.barrier()
    cuda.set_faults("network_error")
    release()
    me.stream.synchronize()
    assert "NET/IB" in failure_of(lambda: call("check_results", ctypes.c_double(60)))


def busy_gpu(me):
    me.check_sum()
    release = me.stream.hold() if me.rank == 1 else lambda: None
    operation = me.start_sum(name="late").order_before(me.stream)
    if me.rank == 1:
        failure_of(lambda: me.join(me.device))
    release()
    failure_of(operation.wait)


def tied_tensors(me):
    for length in (3, 5 << 20):
        tied, other = me.tensor(np.full(length, me.rank + 1)), me.tensor([1])
        me.submit("allreduce", [tied, other, tied]).order_before(me.stream)
        assert (tied.read(me.stream) == 3).all()


def buckets_overlap(me):
    """The first of two buckets that are agreed together runs while the second's input is late."""
    me.check_sum()
    first, second = (me.tensor(np.ones(1 << 18)) for _ in range(2))
    me.stream.synchronize()
    late, reader = cuda.Stream(), cuda.Stream()
    release = late.hold()
    # Rank 1 posts both in one round, after rank 0 has.
    streams = {"first": me.stream.handle, "second": late.handle}
    inputs = {"first": [first], "second": [second]}
    if me.rank == 1:
        me.barrier()
    operations = [
        me.submit("allreduce", inputs[name], name=name, stream=streams[name], flags=WAIT_FOLLOWS)
        for name in streams
    ]
    if me.rank == 0:
        me.barrier()
    operations[1].order_before(late)
    wait_until(lambda: first.read(reader)[0] == me.size)
    release()
    operations[1].wait()


def launches_make_no_threads(me):
    me.check_sum()
    threads = cuda.counter("nccl_threads")
    for _ in range(5):
        me.check_sum()
    assert cuda.counter("nccl_threads") == threads
    # A rank that leaves has the others close their communicators, for which NCCL makes a thread.
    me.barrier()


def stuck(me):
    """No rank comes back from CUDA, so only the agent can end the job."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    me.check_sum()
    release = me.stream.hold()
    me.start_sum(name="doomed").order_before(me.stream)
    me.barrier()
    cuda.set_faults("network_error", "abort_hangs")
    release()
    me.stream.synchronize()


if __name__ == "__main__":
    run_scenario(globals())
