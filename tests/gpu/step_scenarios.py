"""Workers that count what a PyTorch step costs the host on a GPU, and check its numbers.

They collect each optimizer before the next, which would otherwise be one of several.
"""

import contextlib
import copy
import gc
import sys
import unittest.mock
from collections import Counter

import fused_batch_norm
import pytest
import standin_cuda as cuda
import torch
from fake_cuda import FakeCuda
from torch import nn

import horovod.torch as hvd
from horovod import _native
from horovod.common._operation import CPU
from horovod.common.exceptions import HorovodMismatchError

WARM_UP = 14


class Costs:
    """Notes the calls of a script in which it waits for other hosts, or reads from the device."""

    def __init__(self):
        self.meetings, self.reads, self.submitted, self.call = [], [], Counter(), None

    @contextlib.contextmanager
    def counting(self):
        costs, plain_submit = self, _native.submit

        class Operation:
            def __init__(self, *arguments):
                calls = cuda.counter("nccl_calls_of_this_thread")
                self.plain = plain_submit(*arguments)
                self.is_launched = cuda.counter("nccl_calls_of_this_thread") > calls
                costs.submitted[costs.call, arguments[6] != CPU] += 1

            def __getattr__(self, name):
                if name.startswith("wait") and not self.is_launched:
                    costs.meetings.append(costs.call)
                return getattr(self.plain, name)

        def reading(name):
            plain = getattr(torch.Tensor, name)

            def read(tensor, *arguments):
                if "horovod" in sys._getframe(1).f_code.co_filename:
                    costs.reads.append(costs.call)
                return plain(tensor, *arguments)

            return unittest.mock.patch.object(torch.Tensor, name, read)

        with contextlib.ExitStack() as stack:
            stack.enter_context(unittest.mock.patch.object(_native, "submit", Operation))
            for name in ("item", "tolist", "cpu", "__bool__", "__int__", "__float__"):
                stack.enter_context(reading(name))
            yield self

    def __call__(self, name, function, *arguments):
        self.call = name
        return function(*arguments)


class Net(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Linear(8, 16), norm(16), nn.Tanh(), nn.Linear(16, 16), norm(16), nn.Tanh())
        )
        self.heads = nn.ModuleList([nn.Linear(16, 2), nn.Linear(16, 2)])

    def parts(self):
        return self.heads, self.body[3:], self.body[:3]

    def forward(self, batch, second_head):
        """`second_head` is a weight for each row, or None to leave that head out of the graph."""
        features = self.body(batch)
        loss = self.heads[0](features).square().mean()
        if second_head is not None:
            loss = loss + (self.heads[1](features).square() * second_head).mean()
        return loss


class Trainer:
    """Trains a model on all ranks, and a twin on their combined batch."""

    def __init__(self, loop):
        self.loop, self.passes = loop, 3 if loop == "accumulation" else 1
        torch.manual_seed(0)
        self.model = Net(hvd.SyncBatchNorm if loop == "batch_norm" else nn.Identity).double()
        self.twin = Net(nn.BatchNorm1d if loop == "batch_norm" else nn.Identity).double()
        self.twin.load_state_dict(copy.deepcopy(self.model.state_dict()))
        self.plain = torch.optim.SGD(self.twin.parameters(), 0.1, momentum=0.5)
        self.optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.5),
            self.model.named_parameters(),
            backward_passes_per_step=self.passes,
            groups=[list(part.parameters()) for part in self.model.parts()],
        )
        self.scaler = torch.amp.GradScaler("cpu", enabled=loop == "amp")
        self.clips = loop in ("clipping", "amp")

    def step(self, costs=None, without_head=None, edit=None, before_unscale=lambda: None):
        costs = costs or Costs()
        optimizer, scaler = self.optimizer, self.scaler
        costs("zero_grad", optimizer.zero_grad)
        self.plain.zero_grad()
        for batch in torch.randn(self.passes, hvd.size(), 5, 8).double():
            weight = None if hvd.rank() == without_head else 1
            loss = costs("forward", self.model, batch[hvd.rank()], weight)
            costs("backward", scaler.scale(loss).backward)
            weights = torch.tensor([[rank != without_head] for rank in range(hvd.size())])
            self.twin(batch.flatten(0, 1), weights.repeat_interleave(5, 0)).backward()
        before_unscale()
        costs("unscale", scaler.unscale_, optimizer)
        if self.clips:
            for net in (self.model, self.twin):
                costs("clip", nn.utils.clip_grad_norm_, net.parameters(), 0.05)
        if edit:
            edit()
        costs("step", scaler.step, optimizer)
        scaler.update()
        self.plain.step()

    def warm_up(self):
        for _ in range(WARM_UP):
            self.step()
        return self

    def check(self):
        theirs = self.twin.state_dict()
        for name, ours in self.model.state_dict().items():
            assert torch.allclose(ours, theirs[name], atol=1e-7), name


def steady_steps():
    for loop in ("plain", "clipping", "amp", "accumulation", "batch_norm"):
        trainer = Trainer(loop).warm_up()
        fused_batch_norm.calls.clear()
        threads = cuda.counter("nccl_threads")
        with Costs().counting() as costs:
            trainer.model.body[0].weight.register_hook(lambda _, c=costs: setattr(c, "call", "end"))
            trainer.step(costs)
        assert set(costs.meetings) == {"unscale" if loop == "amp" else "step"}, costs.meetings
        # The waits are for the pass's control allreduce and mask, and one more control allreduce.
        assert len(costs.meetings) == 3
        assert costs.reads == [], (loop, costs.reads)
        assert cuda.counter("nccl_threads") == threads
        layers = 2 * (loop == "batch_norm")
        assert costs.submitted["forward", True] == layers
        assert costs.submitted["backward", True] == 2 + layers
        assert costs.submitted["end", True] == 1
        assert list(fused_batch_norm.calls.values()) == [layers] * 4 * bool(layers)
        trainer.check()
        del trainer
        gc.collect()
    # A rank that leaves has the others close their communicators, for which NCCL makes a thread.
    hvd.barrier()


def the_counts_notice_waits():
    """Runs with HVDRUN_LAUNCH_AHEAD=0."""
    trainer = Trainer("clipping").warm_up()
    with Costs().counting() as costs:
        trainer.step(costs)
    assert set(costs.meetings) == {"backward", "step"}
    assert costs.reads == ["step"]
    trainer.step(edit=lambda: trainer.model.heads[0].bias.grad.add_(hvd.rank() - 0.5))
    trainer.check()


def branches():
    """After many alike steps one rank skips a head, whose bucket the other has launched."""
    for loop in ("plain", "clipping", "batch_norm"):
        trainer = Trainer(loop).warm_up()
        for without_head in (1, None, 0, 0, None):
            trainer.step(without_head=without_head)
        trainer.check()
        del trainer
        gc.collect()


def one_rank_edits_before_the_scaler():
    trainer = Trainer("amp").warm_up()
    bias = trainer.model.heads[0].bias
    for step in range(3):
        edits = step == 0 and hvd.rank() == 0
        trainer.step(before_unscale=lambda edits=edits: edits and bias.grad.nan_to_num_())
    trainer.check()


def no_batch():
    """Rank 0's pass waits for its whole device, as cudaFree does, and rank 1 has no pass."""
    trainer = Trainer("plain").warm_up()
    trainer.optimizer.zero_grad()
    if hvd.rank() == 0:
        trainer.model.body[0].weight.register_hook(lambda _: cuda.cu("cuCtxSynchronize"))
        trainer.model(torch.ones(5, 8).double(), 1).backward()
    trainer.optimizer.step()
    weights = hvd.allgather(trainer.model.body[0].weight.detach()[None])
    assert torch.equal(weights[0], weights[1])


def late_leftovers():
    """Rank 1 alone unfreezes a parameter, which rank 0 learns of only in step()."""
    for op in (hvd.Average, hvd.Sum):
        torch.manual_seed(0)
        model = nn.Linear(2, 1)
        model.bias.requires_grad_(False)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0), op=op)
        for step in range(WARM_UP + 1):
            optimizer.zero_grad()
            model.bias.requires_grad_(step == WARM_UP and hvd.rank() == 1)
            model(torch.ones(2)).backward()
            optimizer.step()
        terms = 2 if op == hvd.Sum else 1
        assert (model.weight.grad + 0).tolist() == [[terms] * 2]
        assert (model.bias.grad + 0).tolist() == [terms / 2]
        del optimizer
        gc.collect()


def edits_that_differ():
    trainer = Trainer("plain")

    def add(amount):
        return lambda: trainer.model.heads[0].bias.grad.add_(amount)

    # One that differs when it is new is averaged, however long the loop has been steady.
    trainer.warm_up()
    for _ in range(6):
        trainer.step(edit=add(hvd.rank() - 0.5))
    trainer.check()
    del trainer
    gc.collect()

    trainer = Trainer("clipping").warm_up()
    trainer.step(edit=add(hvd.rank() - 0.5))
    with pytest.raises(HorovodMismatchError, match="in different ways before a recent step"):
        torch.save(trainer.model.state_dict(), "/dev/null")
    with pytest.raises(HorovodMismatchError, match="in different ways"):
        trainer.step()


def batch_norm_layouts():
    """One rank's batch is empty, and so takes the other kernels, in some of these."""
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 0.05)):
        for rows, affine in (((3, 2), True), ((0, 4), True), ((2, 2), False)):
            torch.manual_seed(0)
            whole = (torch.randn(sum(rows), 4, 3, 3) + 3).to(dtype).requires_grad_()
            weights = torch.randn(whole.shape)
            mine = slice(*((0, rows[0]), (rows[0], None))[hvd.rank()])
            part = whole.detach()[mine].contiguous(memory_format=torch.channels_last)
            ours, theirs = hvd.SyncBatchNorm(4, affine=affine), nn.BatchNorm2d(4, affine=affine)
            got, wanted = ours(part.requires_grad_()), theirs(whole)
            (got * weights[mine]).sum().backward()
            (wanted * weights).sum().backward()
            pairs = [(got, wanted[mine]), (part.grad, whole.grad[mine])]
            pairs += zip(ours.buffers(), theirs.buffers())
            for mine, plain in zip(ours.parameters(), theirs.parameters()):
                pairs.append((hvd.allreduce(mine.grad, op=hvd.Sum), plain.grad))
            for left, right in pairs:
                assert left.dtype == right.dtype
                assert torch.allclose(left, right, tolerance, tolerance)


def a_blocking_call_departs():
    """Rank 0's call has returned by then, so it gets the error in place of the wrong sum."""
    for _ in range(8):
        hvd.allreduce(torch.ones(3), name="loss")
    with pytest.raises(HorovodMismatchError, match=r"Mismatched shape in .allreduce\.loss"):
        print("wrong", (hvd.allreduce(torch.ones(3 + hvd.rank()), name="loss") + 0).tolist())
    hvd.shutdown()
    hvd.init()


if __name__ == "__main__":
    hvd.init()
    with FakeCuda(hvd.rank()):
        for name in sys.argv[1:]:
            globals()[name]()
            gc.collect()
    print("done")
