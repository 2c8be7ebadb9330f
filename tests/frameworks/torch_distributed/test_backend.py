"""What the back end does beyond Gloo, or where a comparison with Gloo shows nothing."""

import os
import re
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import wait_until
from support.descriptors import descriptors_by_kind
from worlds import needs_backend, store, world

import horovod.numpy as hvd

pytestmark = [needs_backend, pytest.mark.ranks("3")]

Op = dist.ReduceOp
SHORT = timedelta(seconds=0.3)


def total(value, group=None, op=Op.SUM):
    dist.all_reduce(tensor := torch.tensor(value), op, group)
    return tensor.tolist()


def test_averages_and_premultiplied_sums():
    with world() as (rank, _):
        assert total(3.0 * rank, op=Op.AVG) == 3
        assert total(2.0, op=dist._make_nccl_premul_sum(float(rank))) == 6
        assert total(2.0, op=dist._make_nccl_premul_sum(torch.tensor([0.5]))) == 3
        for op, expected in ((Op.AVG, 2 * rank), (dist._make_nccl_premul_sum(2.0), 12 * rank)):
            whole, part = torch.arange(3.0) * (rank + 1), torch.empty(1)
            dist.reduce_scatter_single(part, whole, op)
            assert part.item() == expected and whole[1] == rank + 1
        dist.reduce(tensor := torch.tensor(3.0 * rank), 1, Op.AVG)
        assert tensor == 3 * rank
        with pytest.raises(RuntimeError, match="PREMUL_SUM takes floating types"):
            total(1, op=dist._make_nccl_premul_sum(2.0))


def test_all_ranks_and_runs_get_the_same_bits():
    with world() as (rank, size):
        own = torch.randn(300_000, generator=torch.Generator().manual_seed(rank))
        dist.all_reduce(first := own.clone())
        time.sleep(0.02 * rank)
        dist.all_reduce(second := own.clone(), async_op=True).wait()
        dist.all_gather(everyone := [torch.empty_like(own) for _ in range(size)], first)
        assert all(torch.equal(second, each) for each in everyone)


def test_uneven_lists_and_other_dtypes():
    with world() as (rank, size):
        group = dist.new_group([2, 0, 1], sort_ranks=False)
        place = group.rank()
        outputs = [torch.empty(each, 2) for each in range(size)]
        dist.all_gather(outputs, torch.full((place, 2), float(place)), group)
        assert [each.tolist() for each in outputs] == [[[n, n]] * n for n in range(size)]
        inputs = [torch.full((each + 1,), 1.0 + rank) for each in range(size)]
        dist.reduce_scatter(output := torch.empty(place + 1), inputs, group=group)
        assert output.tolist() == [6] * (place + 1) and inputs[0] == 1 + rank
        outputs = [torch.empty(place) for _ in range(size)]
        dist.all_to_all(outputs, [torch.full((n,), float(place)) for n in range(size)], group)
        assert [each.tolist() for each in outputs] == [[n] * place for n in range(size)]
        whole = torch.empty(size, dtype=torch.int16) if place == 1 else None
        dist.gather_single(torch.tensor([place]).short(), whole, group=group, group_dst=1)
        assert whole is None or whole.tolist() == [0, 1, 2]
        dist.broadcast(narrow := torch.tensor([float(rank)]).to(torch.float8_e4m3fn), 2)
        assert narrow.float() == 2 and total(1j * rank) == 3j and total(rank == 1) is True


def test_an_output_may_hold_its_input():
    with world() as (rank, _):
        for place in (rank, 0):
            whole = torch.full((3, 50_000), float(rank))
            dist.all_gather_single(whole, whole[place])
            assert whole.unique(dim=1).view(-1).tolist() == [0, 1, 2]
        dist.reduce_scatter_single(whole[rank], whole)
        assert whole[rank].unique() == 3 * rank
        dist.all_to_all_single(row := torch.arange(3) + 10 * rank, row)
        assert row.tolist() == [rank, 10 + rank, 20 + rank]


def test_staging_suits_parameters_and_inference_tensors():
    with world():
        parameter = torch.nn.Parameter(torch.ones(2, 3).t())
        with torch.inference_mode():
            frozen = torch.ones(2, 3).t()
        for tensor in (parameter, frozen):
            dist.all_reduce(tensor, async_op=True).get_future().wait()
            assert tensor.unique().item() == 3


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda odd: dist.all_reduce(torch.ones((2, 3) if odd else (3, 2))), r"2, 3"),
        (lambda odd: dist.all_reduce(torch.ones(2).to(torch.int32 if odd else None)), "int32"),
        (lambda odd: total(1, op=Op.MAX if odd else Op.SUM), "(?i)max"),
        (lambda odd: dist.barrier() if odd else total(1), "barrier"),
        (lambda odd: dist.broadcast(torch.ones(1), odd, async_op=True).wait(), "root"),
        (lambda odd: dist.all_gather_single(torch.ones(3 + 3 * odd), torch.ones(1 + odd)), "shape"),
        (
            lambda odd: dist.all_gather(
                [torch.ones(count) for count in (3 + odd, 3, 2)], torch.ones(3 - odd)
            ),
            r"expects \[4, 3, 2\]",
        ),
    ],
    ids=["shape", "dtype", "reduction", "call", "root", "gathered size", "uneven sizes"],
)
def test_a_mismatch_names_both_ranks_and_spoils_nothing(call, says):
    with world() as (rank, _):
        with pytest.raises(dist.DistBackendError, match=says) as caught:
            call(int(rank == 2))
        assert {"0", "2"} <= set(re.findall(r"rank (\d)", str(caught.value))), caught.value
        assert total(1) == 3


def test_a_receiver_that_expects_something_else_is_told():
    with world() as (rank, _):
        exchange = (torch.ones(3), torch.ones(3), [2, 0, 1] if rank == 1 else None)
        if rank == 1:
            with pytest.raises(dist.DistBackendError, match=r"rank 0 sends 1 .* rank 1 expects 2"):
                dist.all_to_all_single(*exchange)
            with pytest.raises(dist.DistBackendError, match="recv from rank 2"):
                dist.recv(torch.ones(4), 2)
        else:
            dist.all_to_all_single(*exchange)
        if rank == 2:
            dist.send(torch.ones(5), 1)
        dist.barrier()


def test_messages_match_by_tag_and_may_come_from_anyone():
    with world() as (rank, _):
        group, tensor = dist.new_group([2, 1, 0], sort_ranks=False), torch.zeros(200_000)
        if rank == 2:
            for tag in (7, -1):
                sources = {}
                for _ in range(2):
                    source = dist.recv(tensor, group=group, tag=tag)
                    sources[source] = tensor.unique().item()
                assert sources == {0: tag, 1: tag + 1}
        else:
            works = [dist.isend(tensor + tag + rank, 2, group, tag) for tag in (-1, 7)]
            assert all(work.wait() for work in works)


def test_a_batch_is_one_work():
    with world() as (rank, size):
        tensor = torch.zeros(1)
        with dist._coalescing_manager(device=tensor.device, async_ops=True) as manager:
            dist.irecv(tensor, (rank - 1) % size)
            dist.isend(torch.tensor([float(rank)]), (rank + 1) % size)
        manager.works[0].get_future().wait()
        assert tensor == (rank - 1) % size


def test_futures_complete_unasked_and_their_callbacks_may_wait():
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    with world() as (rank, _):
        if rank == 2:
            hvd.barrier()
        work = dist.all_reduce(tensor := torch.ones(2), async_op=True)
        future = work.get_future().then(again)
        if rank != 2:
            assert not work.is_completed() and not future.done()
            with pytest.raises(dist.DistBackendError, match="timed out"):
                work.wait(timedelta(milliseconds=10))
            hvd.barrier()
        wait_until(future.done, "the future")
        assert future.value().tolist() == [9, 9] and work.is_completed()
        assert work.result()[0] is tensor and work.get_future_result().wait() == 0
        failing = dist.all_reduce(torch.ones(rank), async_op=True)
        with pytest.raises(dist.DistBackendError, match="shape"):
            failing.get_future().wait()


def test_calls_on_one_tensor_run_in_their_order():
    with world() as (rank, _):
        tensor = torch.ones(2, 1000)
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:  # Only the others' next call is refused at first, which must not count.
            work.wait()
        dist.all_reduce(tensor[1], async_op=True)
        dist.all_reduce(tensor)
        assert tensor.unique().tolist() == [9, 27]


def test_a_barrier_leaves_earlier_results_in_place():
    with world():
        dist.all_reduce(strided := torch.ones(4, 3).t(), async_op=True)
        dist.barrier()
        assert strided.unique() == 3


@pytest.mark.parametrize("form", ["blocking", "future"])
def test_a_time_out_fails_the_groups_there_are_but_not_a_new_one(form):
    with world() as (rank, _):
        if rank == 0:
            dist.set_timeout(SHORT)
        with pytest.raises(dist.DistBackendError, match=r"all_reduce .*timed out after 0.3 s"):
            if rank == 2:
                dist.recv(torch.ones(1), 0)
            elif form == "future":
                dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
            else:
                total(1)
        assert total(1, dist.new_group()) == 3


def test_a_receive_that_times_out_is_withdrawn():
    with world() as (rank, _):
        dist.set_timeout(SHORT, group := dist.new_group())
        early = dist.irecv(torch.zeros(1), 0, group, tag=1) if rank == 1 else None
        if rank == 1:
            with pytest.raises(dist.DistBackendError, match=r"recv from rank 0 .* timed out"):
                dist.recv(torch.zeros(1), 0, group)
        dist.set_timeout(timedelta(seconds=60), group)
        dist.barrier()
        if rank == 0:
            dist.send(torch.tensor([5.0]), 1, group)
            dist.send(torch.tensor([6.0]), 1, group, tag=1)
        elif rank == 1:
            dist.recv(tensor := torch.zeros(1), 0, group)
            assert tensor == 5 and early.wait() and early.result()[0] == 6


def test_an_abort_ends_the_waits_of_all_ranks():
    with world() as (rank, _):
        group = dist.new_group()
        dist.barrier()
        hvd.barrier()
        if rank == 0:
            dist.distributed_c10d._abort_process_group(group)
        with pytest.raises(dist.DistBackendError, match="destroyed" if rank == 0 else "aborted"):
            total(1, group)


def test_monitored_barrier_names_the_late_ranks():
    with world() as (rank, _):
        dist.monitored_barrier()
        for everyone, named in ((False, "Rank 1"), (True, "Ranks 1, 2")):
            if rank != 0:
                hvd.barrier()
            with pytest.raises(RuntimeError, match=f"{named} failed to pass monitoredBarrier in 3"):
                dist.monitored_barrier(timeout=SHORT, wait_all_ranks=everyone)
            if rank == 0:
                hvd.barrier()
        dist.monitored_barrier()


def test_groups_are_split_formed_by_members_only_and_destroyed():
    with world() as (rank, _):
        split = dist.split_group(split_ranks=[[2, 0], [1]])
        dist.all_gather_object(members := [None] * split.size(), rank, split)
        assert members == ([1] if rank == 1 else [2, 0])
        for _ in range(3):
            pair = dist.new_group([1, 2], group_desc="pair")
            if rank != 0:
                work = dist.all_reduce(tensor := torch.tensor(rank), group=pair, async_op=True)
                dist.destroy_process_group(pair)
                assert tensor == 3 and work.is_completed()
                with pytest.raises(dist.DistBackendError, match="is destroyed"):
                    total(1, pair)
        if rank != 1:
            assert total(rank, dist.new_group([0, 2], use_local_synchronization=True)) == 2


def test_groups_work_in_a_world_of_gloo_and_count_their_own_ranks():
    with world("gloo") as (rank, _):
        pair, everyone = dist.new_group([1, 2], backend="hvd"), dist.new_group(backend="hvd")
        inner = dist.new_group([0, 1], backend="hvd")
        assert total(1, everyone) == 3
        dist.destroy_process_group(everyone)
        hvd.barrier()
        if rank != 2:
            assert total(rank, inner) == 1
        if rank != 0:
            assert total(rank, pair) == 3
            with pytest.raises(dist.DistBackendError, match=r"the global ranks \[1, 2\]"):
                dist.all_reduce(torch.ones(rank), group=pair)


def test_another_back_end_may_serve_the_gpus():
    """NCCL cannot be made without one, so Gloo stands in for it."""
    with world("cpu:hvd,cuda:gloo"):
        group = dist.new_group([0, 1, 2])
        names = [dist.get_backend_impl(group, torch.device(d)).name() for d in ("cpu", "cuda")]
        assert names == ["hvd", "gloo"] and total(1, group) == 3
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        dist.monitored_barrier()
        assert "DDP_DISABLE_COMM_MEM" not in os.environ


class PythonStore(dist.Store):
    """A store that is written in Python, with only the methods that one must have."""

    def set(self, key, value):
        store().set(f"python/{key}", value)

    def get(self, key):
        return store().get(f"python/{key}")

    def check(self, keys):
        return store().check([f"python/{key}" for key in keys])

    def wait(self, keys, *timeout):
        store().wait([f"python/{key}" for key in keys], *timeout)


def test_a_store_may_hold_the_keys_of_earlier_worlds():
    for late in range(3):
        time.sleep(0.05 * (hvd.rank() == late))
        with world(own_store=PythonStore()):
            assert total(1) == 3


def test_a_member_that_never_joins_is_named():
    with world() as (rank, _):
        if rank == 0:
            with pytest.raises(dist.DistStoreError, match="waiting for rank 2 to join"):
                dist.new_group([0, 2], SHORT, use_local_synchronization=True)


def test_a_tensor_on_another_device_is_refused():
    with world():
        backend = dist.group.WORLD._get_backend(torch.device("cuda"))
        with pytest.raises(RuntimeError, match=r"is on meta .*cpu:hvd,cuda:nccl"):
            backend.allreduce([torch.ones(1, device="meta")], dist.AllreduceOptions())


def footprint():
    """The threads, descriptors and shared mappings of this process."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    shared = sum(line.split()[1].endswith("s") for line in maps)
    # The thread that watches for stalls opens files of /proc at times of its own.
    kinds = descriptors_by_kind()
    descriptors = sum(kinds[kind] for kind in kinds if not kind.startswith("/proc/"))
    return len(os.listdir("/proc/self/task")), descriptors, shared


def test_fifty_groups_cost_what_their_two_sets_of_ranks_cost():
    def make(count):
        groups = [dist.new_group(ranks) for ranks in [[0, 1, 2], [2, 1], [1, 2]] * count]
        for group in groups:
            if group != dist.GroupMember.NON_GROUP_MEMBER:
                assert total(1, group) == group.size()
                dist.barrier(group, async_op=True).get_future().wait()
        return footprint()

    with world():
        few = make(1)
        threads, descriptors, mappings = make(17)
        # The pair has its one thread only while it works in the background.
        assert threads <= few[0] + 1 and descriptors <= few[1] and mappings <= few[2]
        assert [thread.name for thread in threading.enumerate()].count("hvd-futures") == 1
    assert footprint()[2] < few[2]
