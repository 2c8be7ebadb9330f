"""Reads what a launcher has put in the environment."""

from __future__ import annotations

import os

__all__ = ["get_env_rank_and_size"]

_PREFIXES = ("HOROVOD", "OMPI_COMM_WORLD", "PMI")
_TORCH = ("RANK", "WORLD_SIZE")
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")


def get_env_rank_and_size() -> tuple[int, int]:
    """This process's rank and the job's size, before init(). (0, 1) without a launcher."""
    strict = [(f"{prefix}_RANK", f"{prefix}_SIZE") for prefix in _PREFIXES]
    if "HVDRUN_INNERMOST" in os.environ:
        pairs = strict[:1]
    elif "TORCHELASTIC_RUN_ID" in os.environ:
        pairs = [_TORCH, *strict]
    else:
        pairs = [*strict, _TORCH, _SLURM]
    for names in pairs:
        rank, size = map(os.environ.get, names)
        if names in strict and (rank is None) != (size is None):
            raise RuntimeError(f"only one of {names[0]} and {names[1]} is set")
        # A launcher of one rank may have started a launcher of several.
        if rank and size and int(size) > 1:
            return int(rank), int(size)
    return 0, 1
