"""Sorts gradients into buckets, each of which travels while the backward pass fills the next."""

from __future__ import annotations

from collections.abc import Sequence

# About eight buckets overlap well with the backward pass, within these limits in bytes.
_BUCKETS, _SMALLEST_BUCKET, _LARGEST_BUCKET = 8, 1 << 20, 32 << 20
# On a GPU the smallest is larger: a bucket takes the host about 80 µs, as 16 MiB take a fast link.
_GPU_FACTOR = 16


def bucket_bytes(total: int, on_gpu: bool) -> int:
    smallest = _SMALLEST_BUCKET * (_GPU_FACTOR if on_gpu else 1)
    return min(max(total // _BUCKETS, smallest), _LARGEST_BUCKET)


def cut_into_buckets(sizes: Sequence[int], on_gpu: bool) -> list[range]:
    """Runs of indices into `sizes`, which are in bytes. Equal sizes give all ranks equal runs.

    The runs fill from the end, as a backward pass does, and are returned in that order.
    """
    limit = bucket_bytes(sum(sizes), on_gpu)
    runs, end, filled = [], len(sizes), 0
    for index in reversed(range(len(sizes))):
        filled += sizes[index]
        if filled >= limit or index == 0:
            runs.append(range(index, end))
            end, filled = index, 0
    return runs
