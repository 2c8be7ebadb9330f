"""The class that PyTorch calls. Its names and arguments are those of c10d's PyBackend.hpp."""

from __future__ import annotations

import functools
import itertools
from datetime import timedelta
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend, Store

from horovod import _native
from horovod._torch_backend import _plans as plans
from horovod._torch_backend import _shared_memory
from horovod._torch_backend._buffers import CODES, Buffers, Described
from horovod._torch_backend._group import Group, refusal
from horovod._torch_backend._hold import wait_out_hold
from horovod._torch_backend._monitored_barrier import monitored_barrier
from horovod._torch_backend._plans import REDUCTIONS, Plan, only
from horovod._torch_backend._work import (
    DONE,
    Batch,
    Work,
    await_hook,
    await_users_of,
    keys,
    unfinished_in,
)
from horovod.common._operation import ALLREDUCE, BARRIER, RECEIVE, SEND

_ANY_RANK = -1
# PyTorch's tags have 32 bits.
_FIRST_OWN_TAG = 1 << 32
_NO_TIME = timedelta()
# The extension raises ValueError for a communicator that has been freed.
_ERRORS = (_native.CommunicatorError, ValueError)


def create_backend(given: Any, _pg_options: object) -> HvdBackend:
    options = Backend.Options("hvd", given.timeout)
    options.global_ranks_in_group = given.global_ranks_in_group or [*range(given.group_size)]
    options.group_name, options.group_desc = given.group_id, given.group_desc
    backend = HvdBackend(given.store, given.group_rank, options)
    # The offer holds for the whole process, so it is not made in a world that is mainly NCCL's.
    is_world = not given.global_ranks_in_group
    if is_world and given.process_group._get_backend_name() == "custom":
        backend.at_shutdown = _shared_memory.offer_to_ddp()
    return backend


class HvdBackend(Backend):
    def __init__(self, store: Store, rank: int, options: Backend.Options) -> None:
        ranks, name = options.global_ranks_in_group, str(options.group_name)
        super().__init__(rank, len(ranks))
        if options.group_desc not in ("", "undefined"):
            name = options.group_desc
        self._options = options
        self._group = Group(store, rank, ranks, f"group {name}", options._timeout.total_seconds())
        self._collectives = 0
        self._own_tags = itertools.count(_FIRST_OWN_TAG)
        self._batch: list[Work] | None = None
        self.at_shutdown: Callable[[], object] = lambda: None

    # ---- Collectives ----

    def allreduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        tensor, how = only("all_reduce", tensors), opts.reduceOp
        if tensor.is_sparse:
            return self._run(plans.allreduce_sparse("all_reduce", tensor, how), opts)
        code, reduction = CODES.get(tensor.dtype), REDUCTIONS.get(hash(how))
        is_plain = tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous()
        if code is None or reduction is None or not is_plain:
            return self._run(plans.allreduce("all_reduce", tensors, how), opts)
        # The general way would double the time of a small call.
        address = tensor.data_ptr()
        described = [(address, address, 0, tensor.shape, code, (tensor,))]
        plan = ("all_reduce", ALLREDUCE, described, tensors, None, reduction, 0, None)
        return self._run(plan, opts)  # type: ignore[arg-type]

    def allreduce_sparse(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        return self.allreduce(tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        return self._run(plans.allreduce("all_reduce_coalesced", tensors, opts.reduceOp), opts)

    def reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        tensor = only("reduce", tensors)
        return self._run(plans.reduce(self._group, tensor, opts.reduceOp, opts.rootRank), opts)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        tensor = only("broadcast", tensors)
        return self._run(plans.broadcast(self._group, tensor, opts.rootRank), opts)

    def allgather(self, lists: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        outputs, tensor = only("all_gather", lists), only("all_gather", inputs)
        if plans.is_uneven(outputs):
            return self._run(plans.allgather_uneven(self._group, outputs, tensor), opts)
        return self._run(plans.allgather("all_gather", self._group, lists, inputs), opts)

    def allgather_coalesced(
        self, by_rank: list[list[Tensor]], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        call = "all_gather_coalesced"
        if any(len(outputs) != len(inputs) for outputs in by_rank):
            raise refusal(call, f"each rank's list must have {len(inputs)} tensors, as the input")
        plan = plans.allgather(call, self._group, [[*each] for each in zip(*by_rank)], inputs)
        return self._run(plan._replace(outputs=[*itertools.chain(*by_rank)]), opts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> dist.Work:
        plan = plans.allgather_single("all_gather_single", self._group, [output], [tensor])
        return self._run(plan, opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        plan = plans.allgather_single("all_gather_single", self._group, outputs, inputs)
        return self._run(plan, opts)

    def gather(self, lists: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        outputs = only("gather", lists) if opts.rootRank == self._group.rank else []
        plan = plans.gather(self._group, outputs, only("gather", inputs), opts.rootRank)
        return self._run(plan, opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> dist.Work:
        return self._run(plans.gather_single(self._group, output, tensor, opts.rootRank), opts)

    def scatter(self, outputs: list[Tensor], lists: list[list[Tensor]], opts: Any) -> dist.Work:
        inputs = only("scatter", lists) if opts.rootRank == self._group.rank else []
        plan = plans.scatter(self._group, only("scatter", outputs), inputs, opts.rootRank)
        return self._run(plan, opts)

    def reduce_scatter(
        self, outputs: list[Tensor], lists: list[list[Tensor]], opts: Any
    ) -> dist.Work:
        output, inputs = only("reduce_scatter", outputs), only("reduce_scatter", lists)
        return self._run(plans.reduce_scatter(self._group, output, inputs, opts.reduceOp), opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> dist.Work:
        call = "reduce_scatter_single"
        plan = plans.reduce_scatter_single(call, self._group, outputs, inputs, opts.reduceOp)
        return self._run(plan, opts)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> dist.Work:
        return self._run(plans.alltoall(self._group, outputs, inputs), opts)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: list[int], rows: list[int], opts: Any
    ) -> dist.Work:
        plan = plans.alltoall_single(self._group, output, tensor, output_rows, rows)
        return self._run(plan, opts)

    def barrier(self, opts: Any) -> dist.Work:
        """As in Gloo, the group's earlier collectives have their results in place afterwards."""
        earlier = [work for work in unfinished_in(self._group) if work.is_collective]

        def finish(_: object) -> None:
            for work in earlier:
                work.join()

        return self._run(Plan("barrier", BARRIER, [], [], finish), opts)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        tag = next(self._own_tags)
        send, receive = (functools.partial(self._transfer, kind, tag) for kind in (SEND, RECEIVE))
        monitored_barrier(self._group, send, receive, self._seconds(opts), wait_all_ranks)

    def _run(self, plan: Plan, opts: Any) -> dist.Work:
        call, kind, tensors, outputs, finish, reduction, root, splits = plan
        group = self._group
        if group.hooked is not None:
            await_hook(group)
        self._collectives += 1
        seconds, key = self._seconds(opts), next(keys) if opts.asyncOp else 0
        try:
            request = self._submit(kind, tensors, key, reduction, root, 0, splits)
            if key:
                work = Work(group, call, request, key, tensors, outputs, finish, seconds)
                return self._track(work)
            if not request.wait(seconds) and not wait_out_hold(request.wait, seconds):
                raise group.time_out(call, seconds, request)
        except _ERRORS as error:
            raise group.exception(call, error) from None
        if finish is not None:
            finish(request)
        return DONE

    def _submit(self, kind: int, tensors: list[Described], *rest: Any) -> _native.Request:
        try:
            return self._group.communicator.submit(kind, tensors, *rest)
        except _native.CommunicatorError:
            await_users_of(tensors)
        return self._group.communicator.submit(kind, tensors, *rest)

    def _seconds(self, opts: Any) -> float:
        timeout: timedelta = opts.timeout
        return timeout.total_seconds() if timeout > _NO_TIME else self._group.timeout

    # ---- Sends and receives ----

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        return self._transfer(SEND, tag, only("send", tensors), rank)

    def recv(self, tensors: list[Tensor], rank: int, tag: int) -> Work:
        return self._transfer(RECEIVE, tag, only("recv", tensors), rank)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self._transfer(RECEIVE, tag, only("recv", tensors), None)

    def _transfer(self, kind: int, tag: int, tensor: Tensor, rank: int | None) -> Work:
        group, call = self._group, "send" if kind == SEND else "recv"
        peer = _ANY_RANK if rank is None else group.root_rank(call, rank)
        buffers, key = Buffers(call), next(keys)
        if kind == SEND:
            described = buffers.describe(buffers.read(tensor), None, tensor.shape, False)
        else:
            described = buffers.describe(None, buffers.write(tensor), tensor.shape, False)
        if rank is not None:
            call += f" {'to' if kind == SEND else 'from'} rank {group.global_ranks[rank]}"
        try:
            request = self._submit(kind, [described], key, 0, peer, tag)
        except _ERRORS as error:
            raise group.exception(call, error) from None
        work = Work(group, call, request, key, [described], [tensor], buffers.copy_back, None)
        return self._track(work)

    def start_coalescing(self) -> None:
        self._batch = []

    def end_coalescing(self) -> Batch:
        works, self._batch = self._batch, None
        return Batch(works or [])

    def _track(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work

    # ---- The group ----

    def getBackendName(self) -> str:
        return "hvd"

    @property
    def options(self) -> Backend.Options:
        return self._options

    @property
    def supports_splitting(self) -> bool:
        return True

    def split(self, store: Store, ranks: list[int], options: Backend.Options) -> HvdBackend | None:
        if self._group.rank not in ranks:
            return None
        options.global_ranks_in_group = [self._group.global_ranks[rank] for rank in ranks]
        return HvdBackend(store, ranks.index(self._group.rank), options)

    def perform_nocolor_split(self, _device: torch.device) -> None:
        """A rank that is no member of a new group has nothing to do for it."""

    def supports_tensor_alloc(self, _device: object) -> bool:
        return True

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return _shared_memory.allocate(size, dtype, device)

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout, self._group.timeout = timeout, timeout.total_seconds()

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def abort(self) -> None:
        self._group.abort(f"{self._group.name} was aborted")
        self.shutdown()

    def shutdown(self) -> None:
        """Peers may still need this rank for its collectives, so those end first."""
        for work in unfinished_in(self._group):
            if work.is_collective:
                work.join()
            elif work.call.startswith("recv"):
                work.cancel()
        if not self._group.is_closed:
            self.at_shutdown()
        self._group.close()
