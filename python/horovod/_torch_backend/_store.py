"""An allgather through any of PyTorch's stores, with which a group's members find each other.

A store may hold the keys of an earlier group of the same name: torchrun's outlives restarts, and a
script may initialise twice. So the members first agree on a fresh prefix. Each leaves a new token,
and rank 0 answers with the prefix under whichever tokens it finds, until all have used it.
"""

from __future__ import annotations

import secrets
import time
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from horovod._torch_backend._hold import extension

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.05


class StoreAllgather:
    def __init__(self, store: Store, rank: int, ranks: list[int], timeout: float) -> None:
        """`ranks` are the members' global ranks, for messages."""
        self._store, self._rank, self._ranks = store, rank, ranks
        self._timeout, self._deadline = timeout, time.monotonic() + timeout
        self._rounds = 0
        #: It is equal on all members, and no other group has it.
        self.prefix = self._offer_prefix() if rank == 0 else self._ask_for_prefix()

    def __call__(self, own: bytes) -> list[bytes]:
        self._rounds += 1
        keys = [f"{self.prefix}/{self._rounds}/{rank}" for rank in range(len(self._ranks))]
        self._store.set(keys[self._rank], own)  # type: ignore[arg-type]
        self._wait(keys)
        return self._store.multi_get(keys)

    def is_late(self) -> bool:
        if time.monotonic() > self._deadline:
            self._deadline = max(self._deadline, time.monotonic() + extension(self._timeout))
        return time.monotonic() > self._deadline

    def _ask_for_prefix(self) -> str:
        token = secrets.token_hex(8)
        self._store.set(f"token/{self._rank}", token)
        self._wait([f"prefix/{token}"])
        prefix = self._store.get(f"prefix/{token}").decode()
        self._store.set(f"{prefix}/0/{self._rank}", "1")
        return prefix

    def _offer_prefix(self) -> str:
        prefix, pause = secrets.token_hex(8), _FIRST_PAUSE
        missing, answered = list(range(1, len(self._ranks))), dict[int, bytes]()
        while True:
            for rank in missing:
                if self._store.check([f"token/{rank}"]):
                    token = self._store.get(f"token/{rank}")
                    if answered.get(rank) != token:
                        self._store.set(f"prefix/{token.decode()}", prefix)
                        answered[rank], pause = token, _FIRST_PAUSE
            missing = [rank for rank in missing if not self._store.check([f"{prefix}/0/{rank}"])]
            if not missing:
                return prefix
            if self.is_late():
                raise self._timed_out(missing)
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _wait(self, keys: list[str]) -> None:
        """Key i is the one that rank i sets."""
        while True:
            seconds = max(self._deadline - time.monotonic(), _LONGEST_PAUSE)
            try:
                return self._store.wait(keys, timedelta(seconds=seconds))
            except RuntimeError as error:
                # A store counts in whole milliseconds, so its time may be up just before ours.
                is_early = time.monotonic() < self._deadline - 1
                if isinstance(error, dist.DistNetworkError) or is_early:
                    raise
                if (more := extension(self._timeout)) <= 0:
                    missing = [n for n, key in enumerate(keys) if not self._store.check([key])]
                    raise self._timed_out(missing) from error
                self._deadline = time.monotonic() + more

    def _timed_out(self, missing: list[int]) -> Exception:
        who = name_ranks([self._ranks[rank] for rank in missing])
        text = f"hvd timed out after {self._timeout:g} s waiting for {who} to join the group"
        return dist.DistStoreError(text)


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) != 1)} {', '.join(map(str, ranks))}"
