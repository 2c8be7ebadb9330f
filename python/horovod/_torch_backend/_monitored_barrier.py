"""A barrier in which rank 0 finds the ranks that are late. The group stays usable afterwards."""

from __future__ import annotations

import time
from typing import Callable

import torch
from torch import Tensor

from horovod._torch_backend._group import Group, failure
from horovod._torch_backend._hold import wait_out_hold
from horovod._torch_backend._store import name_ranks
from horovod._torch_backend._work import Work

#: Starts a send to that rank, or a receive from it, that no other call can match.
Transfer = Callable[[Tensor, int], Work]


def monitored_barrier(
    group: Group, send: Transfer, receive: Transfer, seconds: float, wait_all_ranks: bool
) -> None:
    is_late = torch.zeros(group.size, dtype=torch.bool, device="cpu")
    greetings = torch.zeros(group.size, 1, dtype=torch.bool, device="cpu")
    if group.rank == 0:
        deadline = time.monotonic() + seconds
        # A late rank's receive stays posted, so its greeting is not left over.
        arrivals = {rank: receive(greetings[rank], rank) for rank in range(1, group.size)}
        for rank, arrival in arrivals.items():
            has_come = arrival.poll(deadline - time.monotonic())
            has_come = has_come or wait_out_hold(arrival.poll, seconds)
            is_late[rank] = not (has_come and arrival.wait())
        verdicts = {rank: send(is_late, rank) for rank in arrivals}
        for rank, verdict in verdicts.items():
            if not is_late[rank]:
                verdict.wait()
    else:
        send(greetings[0], 0).wait()
        verdict = receive(is_late, 0)
        verdict.ends_within(seconds)  # That may be longer than the group's time-out.
        verdict.wait()
    if late := [rank for rank, is_it in zip(group.global_ranks, is_late.tolist()) if is_it]:
        who = name_ranks(late if wait_all_ranks else late[:1]).capitalize()
        text = f"{who} failed to pass monitoredBarrier in {round(1000 * seconds)} ms"
        raise failure(f"[Rank {group.global_ranks[group.rank]}]: {text}")
