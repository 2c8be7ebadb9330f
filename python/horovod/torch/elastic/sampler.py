"""Shares an epoch's samples among ranks whose number changes."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sized

from torch.utils.data import Sampler

from horovod.common import _job

__all__ = ["ElasticSampler"]


class ElasticSampler(Sampler[int]):
    """Deals the samples that an epoch has not yet used to the ranks in turn. Make it after init().

    The order of an epoch does not depend on the size of the job, and every step uses the next run
    of it. So one number, `processed_num`, says which samples are done.

    Over committed steps each sample counts once an epoch, except that the last step repeats fewer
    samples than there are ranks, to give each as many. If the global batch is fixed and every size
    divides it, each step sees the same samples as in an undisturbed run, and the result is the same
    within rounding. Random numbers, as of dropout, are not part of the state.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self._order: list[int] = []
        self._order_seed: int | None = None
        # A reset has interrupted this epoch, and no iteration has taken it up yet.
        self._resuming = False
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch. Straight after a reset, naming the interrupted one continues it.

        So the call may stand at the top of the loop, or at its end.
        """
        self._follow_job()
        if not (self._resuming and epoch == self.epoch):
            self.epoch, self.processed_num = epoch, 0
        self._resuming = False
        self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Notes that each rank has used its next `batch_size` samples.

        Call it after each batch. `batch_size` is one rank's, and the same on all. Recording more
        than the rank's samples is a `ValueError`.
        """
        self._follow_job()
        self._resuming = False
        if self._recorded >= self.num_samples:
            raise ValueError(
                f"record_batch() has been told of more than the {self.num_samples} samples that "
                "this rank has, so a reset would skip samples. Call it once for each batch, with "
                "the batch size of one rank"
            )
        self._recorded += batch_size
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        """For checkpoints. The keys are `epoch` and `processed_num`."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Deals the remaining samples anew, repeating the first few to give all ranks as many."""
        job = _job.require()
        self._inits = _job.inits
        self._recorded = 0  # Of this rank's samples, in the current iteration.
        self.rank, self.num_replicas = job.rank, job.size
        self.remaining_indices = self._epoch_order()[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // job.size)
        self.total_size = self.num_samples * job.size
        padded = itertools.cycle(self.remaining_indices)
        self.indices = list(itertools.islice(padded, job.rank, self.total_size, job.size))

    def __iter__(self) -> Iterator[int]:
        self._follow_job()
        self._resuming, self._recorded = False, 0
        return iter(self.indices)

    def __len__(self) -> int:
        self._follow_job()
        return self.num_samples

    def _resume(self) -> None:
        self._resuming = True
        self.reset()

    def _follow_job(self) -> None:
        """Covers a sampler that no TorchState holds."""
        if self._inits != _job.inits:
            self._resume()

    def _epoch_order(self) -> list[int]:
        """Kept between resets, because shuffling a million indices takes longer than a recovery."""
        seed = self.seed + self.epoch if self.shuffle else None
        if (seed, len(self.dataset)) != (self._order_seed, len(self._order)):
            self._order, self._order_seed = list(range(len(self.dataset))), seed
            if self.shuffle:
                random.Random(seed).shuffle(self._order)
        return self._order
