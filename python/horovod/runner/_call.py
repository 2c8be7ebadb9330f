"""horovod.run: calls a function on every rank of a new job."""

# The launcher carries two kinds of file for it, without looking inside: one request to every
# worker, and one result back from each. _worker.py is the other end.

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable, TypeVar

from horovod._counts import positive_integer
from horovod.runner._options import check_controller, elastic_flags, flags, interface_list, renamed

R = TypeVar("R")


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

    ```python
    horovod.run(train, args=(0.1,), num_proc=4, hosts="host1:2,host2:2")
    ```

    `func` calls init() itself. It, its arguments and its result travel by cloudpickle. This works
    from any thread, and from a notebook. Output goes to `sys.stdout` and `sys.stderr`. A failure is
    a `RuntimeError` with the traceback of the rank that failed first.

    `executable` is the workers' Python, by default this one, and `slots` is `--slots-per-host`. The
    other arguments are [hvdrun's options](options.md) of those names.

    `min_num_proc` or `host_discovery_script` makes the job elastic, with `max_num_proc`,
    `reset_limit` and `cooldown_range=(LO, HI)`. The results are then those of the first
    `min_num_proc` ranks of the last generation.
    """
    num_proc = renamed("num_proc", num_proc, "np", np)
    min_num_proc = renamed("min_num_proc", min_num_proc, "min_np", min_np)
    max_num_proc = renamed("max_num_proc", max_num_proc, "max_np", max_np)
    interfaces = renamed(
        "network_interfaces", network_interfaces, "network_interface", network_interface
    )
    if hosts is not None and hostfile is not None:
        raise ValueError("pass `hosts` or `hostfile`, not both")
    check_controller(use_gloo, use_mpi)
    num_proc = positive_integer("num_proc", num_proc)
    if min_num_proc is not None:
        min_num_proc = positive_integer("min_num_proc", min_num_proc)
    if max_num_proc is not None:
        max_num_proc = positive_integer("max_num_proc", max_num_proc)

    values = {
        "--num-proc": num_proc,
        "--hosts": hosts,
        "--hostfile": hostfile,
        "--slots-per-host": slots,
        "--start-timeout": start_timeout,
        "--ssh-port": ssh_port,
        "--ssh-identity-file": ssh_identity_file,
        "--output-filename": output_filename,
        "--network-interfaces": interface_list(interfaces),
        "--host-discovery-script": host_discovery_script,
        "--mpi-args": mpi_args or None,
    }
    options = flags(values)
    options += ["--verbose"] if verbose else []
    if min_num_proc is not None or host_discovery_script is not None:
        options += elastic_flags(min_num_proc, max_num_proc, reset_limit, cooldown_range)

    # Imported here, because `import horovod` should stay quick.
    from horovod.runner._driver import call

    results = call((func, args, kwargs or {}), num_proc, options, executable or sys.executable)
    return results[: min_num_proc or num_proc]
