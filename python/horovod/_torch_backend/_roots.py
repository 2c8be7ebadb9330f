"""Root communicators, each of which serves all the groups that lie within its ranks.

A new group makes a root only if its members have none in common that still works. So a world of
this back end has one, and a group that is made after a failure gets a new one.
"""

from __future__ import annotations

import collections
import json
import os
import threading
from typing import NamedTuple

from horovod import _native
from horovod._torch_backend._store import StoreAllgather

# By their prefix in the store, oldest first.
_roots: dict[str, Root] = {}
os.register_at_fork(after_in_child=_roots.clear)


class Root:
    def __init__(self, allgather: StoreAllgather, rank: int, ranks: list[int], name: str) -> None:
        self.rank = rank
        self.global_ranks = ranks
        self.has_failed = False
        # hvdrun's code in a rank reports its stalls, and knows whether it works meanwhile.
        is_watched = os.environ.get("HVDRUN_RANK_PID") == str(os.getpid())
        self.communicator = _native.init_communicator(
            rank,
            len(ranks),
            lambda own: b"".join(allgather(own)),
            name,
            allgather.is_late,
            is_watched,
        )
        self._prefix = allgather.prefix
        self._lock = threading.RLock()
        self._groups = 1
        self._uses = collections.Counter([(tuple(range(len(ranks))), name)])
        _roots[self._prefix] = self

    def add(self, ranks: list[int], name: str, allgather: StoreAllgather) -> _native.Communicator:
        members = tuple(sorted(ranks))
        with self._lock:
            # PyTorch gives a destroyed group's name to another, which the runtime does not allow.
            self._uses[members, name] += 1
            if (uses := self._uses[members, name]) > 1:
                name = f"{name} ({uses})"
            communicator = self.communicator.create(members, name, allgather.is_late)
            self._groups += 1
        return communicator

    def remove(self, communicator: _native.Communicator) -> None:
        with self._lock:
            if communicator is not self.communicator:
                communicator.free()
            self._groups -= 1
            if self._groups == 0:
                self.free()

    def abort(self, reason: str) -> None:
        with self._lock:
            self.has_failed = True
            if self._prefix in _roots:
                self.communicator.abort(reason)

    def free(self) -> None:
        with self._lock:
            if _roots.pop(self._prefix, None) is not None:
                self.communicator.free()


class Membership(NamedTuple):
    root: Root
    communicator: _native.Communicator
    #: Each member's rank in the root, by its rank in the group.
    root_ranks: list[int]


def join(allgather: StoreAllgather, rank: int, global_ranks: list[int], name: str) -> Membership:
    usable = {prefix: root for prefix, root in _roots.items() if not root.has_failed}
    own = json.dumps({prefix: root.rank for prefix, root in usable.items()})
    offers = [json.loads(offer) for offer in allgather(own.encode())]
    for prefix in offers[0]:
        if all(prefix in offer for offer in offers):
            root, ranks = usable[prefix], [offer[prefix] for offer in offers]
            return Membership(root, root.add(ranks, name, allgather), ranks)
    root = Root(allgather, rank, global_ranks, name)
    return Membership(root, root.communicator, list(range(len(global_ranks))))


def free_all() -> None:
    for root in list(_roots.values()):
        root.free()
