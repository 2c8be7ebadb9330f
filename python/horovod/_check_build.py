"""Prints the text of `hvdrun --check-build`, whose first part scripts search as Horovod's."""

from __future__ import annotations

import contextlib
import importlib
import sys

import horovod
from horovod.common import _basics, _gpu_libraries

_FRAMEWORKS = {"TensorFlow": "tensorflow", "PyTorch": "torch", "MXNet": "mxnet", "JAX": "jax"}


def _imports(module: str) -> bool:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            importlib.import_module(f"horovod.{module}")
    except Exception:  # A broken installation of a framework can raise anything.
        return False
    return True


def _section(title: str, items: dict[str, bool]) -> str:
    lines = [f"    [{'X' if available else ' '}] {name}" for name, available in items.items()]
    return "\n".join([f"Available {title}:", *lines])


def _finding(name: str, version: int, description: str) -> str:
    return f"{name}: {description if version else f'not available ({description})'}"


def report() -> str:
    # The frameworks come first, because operations use the NCCL that they bring.
    frameworks = {name: _imports(module) for name, module in _FRAMEWORKS.items()}
    driver, nccl = _gpu_libraries.load("cuda"), _gpu_libraries.load("nccl")
    controllers = {"MPI": _basics.mpi_built(), "Gloo": _basics.gloo_built()}
    libraries = {"NCCL": nccl[0] != 0, "DDL": _basics.ddl_built(), "CCL": _basics.ccl_built()}
    return "\n\n".join(
        [
            f"Horovod v{horovod.__version__}:",
            _section("Frameworks", frameworks),
            _section("Controllers", controllers),
            _section("Tensor Operations", {**libraries, **controllers}),
            f"{_finding('CUDA driver', *driver)}\n{_finding('NCCL', *nccl)}",
        ]
    )


if __name__ == "__main__":
    print(report())
