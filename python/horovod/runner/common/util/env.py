"""Reads what a launcher has put in the environment."""

from __future__ import annotations

import os

__all__ = ["get_env_rank_and_size"]


def get_env_rank_and_size() -> tuple[int, int]:
    """This process's rank and the job's size, before init(). (0, 1) without a launcher."""
    for prefix in ("HOROVOD", "OMPI_COMM_WORLD", "PMI"):
        rank, size = os.environ.get(f"{prefix}_RANK"), os.environ.get(f"{prefix}_SIZE")
        if rank is not None and size is not None:
            return int(rank), int(size)
        if rank is not None or size is not None:
            raise RuntimeError(f"only one of {prefix}_RANK and {prefix}_SIZE is set")
    return 0, 1
