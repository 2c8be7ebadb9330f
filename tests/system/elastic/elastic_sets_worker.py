"""Reports, in each generation, what its process sets add up to."""

import elastic_probe as probe

import horovod.numpy as hvd
from horovod.common.elastic import ObjectState, run_fn


def total(members):
    """Of rank + 1 over the members, as the first of them has it."""
    if members.process_set_id is None:
        return None
    mine = 0
    if members.included():
        mine = hvd.allreduce(hvd.rank() + 1, op=hvd.Sum, process_set=members)
    return int(hvd.broadcast(mine, members.ranks[0]))


def replace_the_last_rank():
    global last
    hvd.remove_process_set(last)
    last = hvd.add_process_set([hvd.size() - 1])


@run_fn
def train(state):
    if state.stored is None:
        state.stored = hvd.add_process_set([1, 2])
        hvd.remove_process_set(dropped)
    inner = hvd.add_process_set([0, 2]) if hvd.size() > 2 else None
    sets = {"pair": pair, "ends": ends, "last": last, "stored": state.stored, "dropped": dropped}
    probe.note("sets", inner=inner and total(inner), **{k: total(v) for k, v in sets.items()})
    while not probe.should_stop():
        state.step += 1
        probe.commit(state)


pair = hvd.ProcessSet([0, 1])
hvd.init(process_sets=[pair])
hvd.init(process_sets="dynamic")
ends, dropped = hvd.add_process_set([0, 3]), hvd.add_process_set([2, 3])
last = hvd.add_process_set([hvd.size() - 1])
state = ObjectState(stored=None, step=0)
state.register_reset_callbacks([replace_the_last_rank])
train(state)
