"""The checks, the most telling first."""

from __future__ import annotations

from dataclasses import dataclass

_EAGER_LOOPS = ("plain", "amp", "clipping", "accumulation", "sync-batch-norm")


@dataclass(frozen=True)
class Job:
    """Consecutive checks with equal jobs share their processes, until one of them fails."""

    name: str
    ranks: int
    uses_every_gpu: bool = False  # It has more ranks on a machine with more GPUs.
    modules: tuple[str, ...] = ()  # It is skipped where one of these is not installed.
    variables: tuple[tuple[str, str], ...] = ()
    elastic: bool = False
    loses_a_rank: bool = False
    may_use_host: bool = False


@dataclass(frozen=True)
class Check:
    name: str
    job: Job
    seconds: float  # A generous estimate, which sets its share of the budget.
    function: str  # In a module of ranks/.
    arguments: tuple[str, ...] = ()


def _speed(name: str, job: Job) -> list[Check]:
    return [
        Check(f"{name}-allreduce", job, 10, "speed.allreduce"),
        *(Check(f"{name}-{loop}", job, 12, "speed.step", (loop,)) for loop in _EAGER_LOOPS),
        Check(f"{name}-compile", job, 60, "speed.step", ("compile",)),
    ]


_TWO = Job("two", 2)
_THREE = Job("three", 3, uses_every_gpu=True)
# With one rank, only the optimizer of an elastic job does all its work.
_ONE = Job("one", 1, variables=(("HOROVOD_ELASTIC", "1"),))
_TRACED = Job("traced", 2, variables=(("HOROVOD_TIMELINE", "DYNAMIC"),))
# JAX and TensorFlow would take most of the memory of a GPU that other ranks need.
_SPARING = (("XLA_PYTHON_CLIENT_PREALLOCATE", "false"), ("TF_FORCE_GPU_ALLOW_GROWTH", "true"))
_JAX = Job("jax", 2, modules=("jax", "optax"), variables=_SPARING)
_TENSORFLOW = Job("tensorflow", 2, modules=("tensorflow",), variables=_SPARING)
_AGREEING = Job("agreeing", 2, variables=(("HVDRUN_LAUNCH_AHEAD", "0"),))

MACHINE = Check("machine", Job("machine", 1), 10, "machine.describe")
CHECKS = [
    MACHINE,
    Check("example", Job("example", 2), 40, "example.train"),
    Check("operations", _THREE, 40, "operations.every_dtype"),
    Check("uneven-allgather", _THREE, 10, "operations.uneven_allgather"),
    Check("float16-average", _THREE, 10, "operations.float16_average"),
    Check("training", _THREE, 15, "training.matches_one_process"),
    Check("sync-batch-norm", _THREE, 15, "batch_norm.matches_combined_batch"),
    Check("process-sets", _THREE, 15, "operations.sets_and_join"),
    Check("messages", _THREE, 15, "messages.send_and_receive"),
    Check("streams", _TWO, 10, "streams.are_ordered"),
    Check("waits-eager", _TWO, 25, "overlap.count_waits", _EAGER_LOOPS),
    Check("mismatch", _TWO, 10, "failures.departure_from_order"),
    Check("killed-rank", Job("killed", 3, loses_a_rank=True), 20, "failures.killed_rank"),
    Check("checkpoint", Job("checkpoint", 2, loses_a_rank=True), 20, "failures.checkpoint"),
    Check("elastic", Job("elastic", 3, elastic=True), 45, "training.survives_a_kill"),
    Check("snapshot", Job("snapshot", 2), 25, "snapshots.round_trip"),
    Check("stall-report", Job("stall", 2), 30, "stalls.late_rank"),
    Check("warm-restart", Job("restart", 1), 45, "restarts.warm_restart"),
    Check("copy-kernel", _ONE, 10, "speed.copy_kernel"),
    *_speed("speed-1", _ONE),
    *_speed("speed-2", _TWO),
    Check("waits-compile", _TWO, 40, "overlap.count_waits", ("compile",)),
    Check("buckets-plain", _TRACED, 10, "overlap.time_buckets", ("plain",)),
    Check("buckets-compile", _TRACED, 40, "overlap.time_buckets", ("compile",)),
    Check("jax", _JAX, 40, "on_jax.train"),
    Check("tensorflow", _TENSORFLOW, 40, "on_tensorflow.train"),
    Check("host-path", Job("host", 2, may_use_host=True), 15, "operations.host_path"),
    *_speed("speed-3", _THREE),
    *_speed("agreed-2", _AGREEING),
]


def select(prefixes: list[str]) -> list[Check]:
    """The checks whose names start with one of these, after the one that counts the GPUs."""
    for prefix in prefixes:
        if not any(check.name.startswith(prefix) for check in CHECKS):
            raise ValueError(f"no check's name starts with {prefix!r}")
    wanted = tuple(prefixes or [""])
    return [check for check in CHECKS if check is MACHINE or check.name.startswith(wanted)]
