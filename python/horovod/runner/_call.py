"""horovod.run: calls a function on every rank of a new job.

The launcher carries two kinds of file for it, without looking inside: one request to every worker,
and one result back from each. _worker.py is the other end.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable, TypeVar

R = TypeVar("R")


def _replacing(new_name: str, new: Any, old_name: str, old: Any) -> Any:
    if old is None:
        return new
    warnings.warn(
        f"`{old_name}` is deprecated; pass `{new_name}`", DeprecationWarning, stacklevel=3
    )
    return old


def _check_sizes(size: int, least: int | None, most: int | None) -> None:
    bounds = {"min_num_proc": least, "max_num_proc": most}
    given = {"num_proc": size, **{k: value for k, value in bounds.items() if value is not None}}
    for name, value in given.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}")


def _flags(values: Mapping[str, Any]) -> list[str]:
    return [f"{flag}={value}" for flag, value in values.items() if value is not None]


def _elastic_options(
    least: int | None,
    most: int | None,
    script: str | None,
    reset_limit: int | None,
    cooldown_range: Sequence[int] | None,
) -> list[str]:
    options = _flags(
        {
            "--min-np": least,
            "--max-np": most,
            "--host-discovery-script": script,
            "--reset-limit": reset_limit,
        }
    )
    if cooldown_range is None:
        return options
    if isinstance(cooldown_range, str) or len(cooldown_range) != 2:
        raise ValueError(f"cooldown_range must be two numbers of seconds, not {cooldown_range!r}")
    return [*options, "--blacklist-cooldown-range", *map(str, cooldown_range)]


def run(
    func: Callable[..., R],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | os.PathLike[str] | None = None,
    host_discovery_script: str | None = None,
    start_timeout: int | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | os.PathLike[str] | None = None,
    disable_cache: bool | None = None,
    output_filename: str | os.PathLike[str] | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Iterable[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[R]:
    """Runs `func(*args, **kwargs)` in `num_proc` new processes, and returns the results by rank.

    `func` calls init() itself. The other arguments are hvdrun's options. If a rank fails, this
    raises a RuntimeError that holds the rank's traceback. `min_num_proc` or `host_discovery_script`
    makes the job elastic, and the results are then those of the first `min_num_proc` ranks.
    """
    num_proc = _replacing("num_proc", num_proc, "np", np)
    min_num_proc = _replacing("min_num_proc", min_num_proc, "min_np", min_np)
    max_num_proc = _replacing("max_num_proc", max_num_proc, "max_np", max_np)
    interfaces = _replacing(
        "network_interfaces", network_interfaces, "network_interface", network_interface
    )
    if hosts is not None and hostfile is not None:
        raise ValueError("pass `hosts` or `hostfile`, not both")
    if use_gloo and use_mpi:
        raise ValueError("pass `use_gloo` or `use_mpi`, not both")
    _check_sizes(num_proc, min_num_proc, max_num_proc)
    if interfaces is not None and not isinstance(interfaces, str):
        interfaces = ",".join(interfaces)
    values = {
        "--num-proc": num_proc,
        "--hosts": hosts,
        "--hostfile": hostfile,
        "--slots-per-host": slots,
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": ssh_identity_file,
        "--output-filename": output_filename,
        "--network-interfaces": interfaces or None,
    }
    options = _flags(values)
    options += ["--verbose"] if verbose else []
    if min_num_proc is not None or host_discovery_script is not None:
        options += _elastic_options(
            min_num_proc, max_num_proc, host_discovery_script, reset_limit, cooldown_range
        )

    # Imported here, because `import horovod` should stay quick.
    from horovod.runner._driver import call

    results = call((func, args, kwargs or {}), num_proc, options, executable or sys.executable)
    return results[: min_num_proc or num_proc]
