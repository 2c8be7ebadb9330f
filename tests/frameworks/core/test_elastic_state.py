"""States, samplers and run() in static jobs, whose resets keep the same ranks."""

import copy
import pickle
import random
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import horovod.torch as hvd
from horovod.common import _job
from horovod.common.elastic import ObjectState, State, run_fn
from horovod.common.exceptions import HostsUpdatedInterrupt
from horovod.torch.elastic import ElasticSampler, TorchState
from horovod.torch.elastic import state as handlers

alone = pytest.mark.ranks()
together = pytest.mark.ranks("3")


def parts(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def take_step(model, optimizer, scheduler):
    optimizer.zero_grad()
    model(torch.arange(12.0).view(4, 3).sin()).square().mean().backward()
    optimizer.step()
    scheduler.step()


def contents(*holders):
    return repr([holder.state_dict() for holder in holders])


@alone
def test_restore_goes_back_in_place_any_number_of_times():
    model, optimizer, scheduler = ours = parts(0)
    scale = nn.Parameter(torch.ones(1))
    state = TorchState(model, optimizer, scheduler=scheduler, scale=scale, log={"loss": [1]})
    take_step(*ours)
    state.log["loss"].append(scale.sum() * 2)  # deepcopy() refuses a tensor with a history.
    state.commit()
    committed = contents(*ours)
    for _ in range(2):
        take_step(*ours)
        state.log["loss"].append(3)
        scale.data += 1
        assert contents(*ours) != committed
        state.restore()
        assert contents(*ours) == committed
        assert state.log == {"loss": [1, 2]} and scale == 1
    assert (state.model, state.optimizer, state.scheduler) == ours and state.scale is scale


@alone
def test_assigning_a_model_saves_it():
    for state in (TorchState(nn.Linear(1, 1)), TorchState()):
        state.model = model = nn.Linear(2, 2)
        saved = contents(model)
        nn.init.zeros_(model.weight)
        state.restore()
        assert state.model is model and contents(model) == saved


@alone
def test_a_save_that_fails_changes_no_part_of_the_commit():
    class Gathering(TorchState):
        def save(self):
            super().save()
            raise hvd.HorovodInternalError("a rank died")

    model, optimizer, _ = ours = parts(0)
    state = Gathering(model, optimizer, step=0)
    committed = contents(model, optimizer)
    take_step(*ours)
    state.step = 1
    with pytest.raises(hvd.HorovodInternalError):
        state.commit()
    state.restore()
    assert (contents(model, optimizer), state.step) == (committed, 0)


@alone
def test_bad_input_is_named():
    with pytest.raises(TypeError, match="'guard' cannot be copied"):
        ObjectState(guard=threading.Lock())
    with pytest.raises(TypeError, match="its State, not int"):
        hvd.elastic.run(print)(1)


@together
def test_sync_gives_every_rank_the_state_of_rank_0():
    class Tagged(nn.Linear):
        def get_extra_state(self):
            return self.tag

        def set_extra_state(self, tag):
            self.tag = tag

    model, optimizer, scheduler = ours = parts(hvd.rank())
    if hvd.rank() == 0:
        take_step(*ours)  # The others have no moments yet.
    tagged, scale = Tagged(1, 1), nn.Parameter(torch.tensor(float(hvd.rank())))
    tagged.tag = ["x"] * hvd.rank()
    expected = hvd.broadcast_object(contents(*ours, tagged))
    state = TorchState(model, optimizer, lr=scheduler, tagged=tagged, scale=scale, n=hvd.rank())
    state.n = 10  # Outside run(), the saved value counts.
    state.sync()
    for _ in range(2):
        assert (contents(*ours, tagged), state.n, scale.item()) == (expected, 0, 0)
        take_step(*ours)
        state.restore()


@together
def test_a_state_written_for_horovod_sees_its_calls_in_order():
    calls = []

    class Counter(State):
        def __init__(self):
            self.value = self.saved = hvd.rank()
            super().__init__(hvd.broadcast_object, hvd.rank)

        def save(self):
            self.saved = self.value

        def restore(self):
            calls.append(f"restore among {hvd.size()}")
            self.value = self.saved

        def sync(self):
            calls.append("sync")
            self.value = self._bcast_object(self.value)

        def reset(self):
            calls.append("reset")

    script = iter(["fail", 1, 2, 3, None])

    @hvd.elastic.run
    def count(state, by, *, unit):
        calls.append(state.value)
        state.value += by
        if (event := next(script)) == "fail":
            hvd.barrier()
            raise hvd.HorovodInternalError("a rank died")
        if event and hvd.rank() == 2:
            state.on_hosts_updated(0, event)
        state.commit()
        return f"{state.value} {unit}"

    state, inits = Counter(), _job.inits
    state.register_reset_callbacks([lambda: calls.append("callback")])
    assert count(state, 10, unit="steps") == "40 steps"
    assert calls == [
        *("sync", 0),
        *("restore among 3", "reset", "callback", "sync", 0),
        *("reset", "callback", 10),  # Where hosts have only left, all states are still equal.
        *("reset", "callback", "sync", 20),
        *("reset", "callback", "sync", 30),
    ]
    assert _job.inits == inits + 4


@together
def test_an_interrupt_between_commits_keeps_the_progress_and_drops_the_gradients():
    model, optimizer, _ = ours = parts(0)
    state, seen = TorchState(model, optimizer, step=0), []
    state.step = 5

    @hvd.elastic.run
    def train(state):
        seen.append((state.step, [param.grad for param in model.parameters()]))
        if len(seen) == 1:
            take_step(*ours)
            state.step += 1
            seen.append(contents(model, optimizer))
            state.on_hosts_updated(0, 2)
            state.check_host_updates()
        return contents(model, optimizer)

    assert train(state) == seen[1]
    assert seen[::2] == [(5, [None] * 6), (6, [None] * 6)]


@together
@pytest.mark.parametrize("event", ["failure", "new hosts", "failure inside a commit"])
def test_a_reset_leaves_each_rank_the_values_that_it_has_changed_itself(event):
    rank, starts = hvd.rank(), []
    state = TorchState(step=rank, total=0, seen=torch.zeros(1), best=torch.zeros(1), order=None)
    state.register_reset_callbacks([lambda: setattr(state, "order", rank)])

    @hvd.elastic.run
    def train(state):
        starts.append((state.step, state.total, int(state.seen), int(state.best), state.order))
        if len(starts) == 1:
            state.step += 1
            state.total += 10 * rank + 1
            state.seen += rank + 1
            state.best += 5 * (rank == 0)
            state.commit()
        if len(starts) == 3:
            return
        if event == "new hosts":
            state.on_hosts_updated(0, 2)
            state.check_host_updates()
        state.step += 1
        if event == "failure inside a commit" and len(starts) == 1 and rank != 2:
            state.save()
        hvd.barrier()
        raise hvd.HorovodInternalError("a rank died")

    train(state)
    step, owner = (2, rank % 2) if event == "failure inside a commit" else (1, rank)
    assert starts == [(0, 0, 0, 0, None), *[(step, 10 * owner + 1, owner + 1, 5, 0)] * 2]


@together
def test_a_mismatch_is_not_retried():
    inits = _job.inits
    with pytest.raises(hvd.HorovodMismatchError, match="ragged"):
        hvd.elastic.run(lambda _: hvd.allreduce(torch.ones(hvd.rank() + 1), name="ragged"))(
            TorchState()
        )
    assert _job.inits == inits


@alone
def test_a_static_job_gives_up_and_other_errors_pass():
    tries = []

    def train(state, error):
        tries.append(error)
        state.commit()
        raise error("again")

    for error, count in ((hvd.HorovodInternalError, 6), (KeyError, 1)):
        with pytest.raises(error, match="again"):
            run_fn(train)(ObjectState(), error)
        assert tries.count(error) == count


@alone
def test_an_adapter_can_unwrap_its_frameworks_errors():
    errors = [OSError("hosts"), OSError("disk")]

    def train(state):
        raise errors.pop(0)

    def unwrap(error):
        return HostsUpdatedInterrupt(True) if "hosts" in str(error) else error

    with pytest.raises(OSError, match="disk"):
        run_fn(train, unwrap=unwrap)(ObjectState())


@alone
def test_a_commit_runs_one_collective(monkeypatch):
    from horovod import _native

    state, submit, names = TorchState(*parts(0)[:2], step=0), _native.submit, []
    monkeypatch.setattr(_native, "submit", lambda *args: names.append(args[3]) or submit(*args))
    for uses_gpus in (False, True):
        monkeypatch.setattr(_job, "gpu_waits", [lambda uses_gpus=uses_gpus: uses_gpus])
        state.commit()
    assert names == ["elastic.commit"] * 2


@alone
def test_custom_handlers():
    class ListHandler(handlers.StateHandler):
        def save(self):
            self.saved = list(self.value)

        def restore(self):
            self.value[:] = self.saved

    registry, items = handlers.get_handler_registry(), [1]
    assert [kind for kind, _ in registry] == [nn.Module, torch.optim.Optimizer, ElasticSampler]
    handlers.set_handler_registry([*registry, (list, ListHandler)])
    try:
        state = TorchState(items=items)
    finally:
        handlers.set_handler_registry(registry)
    state.commit()
    items.append(2)
    state.restore()
    assert state.items is items and items == [1]


@together
def test_process_sets_survive_and_may_be_added_again():
    hvd.shutdown()
    fixed = hvd.ProcessSet([0, 2])
    hvd.init(process_sets=[fixed])
    hvd.init(process_sets="dynamic")
    sums = []

    @hvd.elastic.run
    def train(state):
        added = hvd.add_process_set([1, 2])
        with pytest.raises(ValueError, match="already exists"):
            hvd.add_process_set([1, 2])
        for members in (state.members, added):
            if members.included():
                sums.append(int(hvd.allreduce(torch.tensor(1), op=hvd.Sum, process_set=members)))
        hvd.barrier()
        if _job.inits == inits:
            raise hvd.HorovodInternalError("a rank died")
        return added

    inits = _job.inits
    added = train(TorchState(members=fixed))
    assert sums == [2] * (4 if hvd.rank() == 2 else 2)
    assert copy.deepcopy(fixed) is fixed and pickle.loads(pickle.dumps(fixed)) is fixed
    assert hvd.remove_process_set(added) and hvd.remove_process_set(fixed)
    assert fixed.process_set_id is added.process_set_id is None


@pytest.fixture
def resize(monkeypatch):
    """Makes this process the given rank of a new generation."""

    def to(rank, size):
        monkeypatch.setattr(_job, "current", _job.current._replace(rank=rank, size=size))
        monkeypatch.setattr(_job, "inits", _job.inits + 1)

    return to


@alone
def test_the_samplers_order_and_padding(resize):
    order = list(range(10))
    random.Random(7 + 2).shuffle(order)
    resize(1, 4)
    sampler = ElasticSampler(range(10), seed=7)
    sampler.set_epoch(2)
    assert (list(sampler), len(sampler), sampler.total_size) == ([*order[1::4]], 3, 12)
    sampler.record_batch(0, 2)
    assert len(sampler) == 3 and sampler.state_dict() == {"epoch": 2, "processed_num": 8}
    resize(6, 7)  # The padding is longer than what remains.
    assert (list(sampler), sampler.remaining_indices) == ([order[8]], order[8:])
    sampler.record_batch(0, 1)
    sampler.reset()
    assert list(sampler) == []
    assert list(ElasticSampler(range(14), shuffle=False)) == [6, 13]


@alone
def test_recording_the_batch_size_of_all_ranks_is_an_error(resize):
    resize(0, 2)
    sampler = ElasticSampler(range(12))
    for _ in range(2):
        for index, _ in enumerate(DataLoader(range(12), 4, sampler=sampler)):
            sampler.record_batch(index, 4)
    with pytest.raises(ValueError, match="batch size of one rank"):
        for index, _ in enumerate(DataLoader(range(12), 2, sampler=sampler)):
            sampler.record_batch(index, 4)


@alone
def test_only_a_reset_makes_set_epoch_continue_an_epoch(resize):
    sampler = ElasticSampler(range(10), shuffle=False)
    sampler.record_batch(0, 4)
    resize(0, 1)
    sampler.set_epoch(0)
    assert list(sampler) == [4, 5, 6, 7, 8, 9]
    sampler.set_epoch(0)
    assert len(sampler) == 10


@alone
@pytest.mark.parametrize("seed", range(20))
def test_every_sample_counts_once_across_random_resizes(resize, seed):
    chance = random.Random(seed)
    dataset, progress, used = range(chance.randint(1, 200)), {"epoch": 3, "processed_num": 0}, []
    while len(used) < len(dataset):
        size, batch, steps = (chance.randint(1, most) for most in (9, 4, 5))
        shares = []
        for rank in range(size):
            resize(rank, size)
            sampler = ElasticSampler(dataset, seed=seed)
            sampler.load_state_dict(progress)
            shares.append(list(sampler)[: batch * steps])
            for step in range(-(-len(shares[-1]) // batch)):
                sampler.record_batch(step, batch)
        assert len({len(share) for share in shares}) == 1
        progress = sampler.state_dict()
        used += [index for turn in zip(*shares) for index in turn]
    assert sorted(used[: len(dataset)]) == list(dataset)
    assert len(used) - len(dataset) < size
