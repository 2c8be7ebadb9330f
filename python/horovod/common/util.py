"""Questions about the installation. None of them needs init()."""

from __future__ import annotations

import importlib.util

from horovod.common import _basics

__all__ = [
    "ccl_built",
    "ddl_built",
    "extension_available",
    "gloo_built",
    "gpu_available",
    "mpi_built",
    "nccl_built",
]

_ADAPTERS = ("jax", "mxnet", "numpy", "tensorflow", "torch")


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether `horovod.<ext_base_name>` exists and its framework is installed."""
    if ext_base_name not in _ADAPTERS:
        problem = "hvdrun has no module for it"
    elif importlib.util.find_spec(ext_base_name) is None:
        problem = "it is not installed"
    else:
        return True
    if verbose:
        print(f"{ext_base_name} is not available: {problem}")
    return False


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Whether `horovod.<ext_base_name>` can run operations on GPU tensors here."""
    return extension_available(ext_base_name, verbose) and _basics.cuda_built()


def gloo_built(verbose: bool = False) -> bool:
    """True: it stands for the built-in controller."""
    return _basics.gloo_built()


def mpi_built(verbose: bool = False) -> bool:
    """False."""
    return _basics.mpi_built()


def nccl_built(verbose: bool = False) -> int:
    """The version code of the NCCL that GPU operations would use, or 0."""
    return _basics.nccl_built()


def ddl_built(verbose: bool = False) -> bool:
    """False."""
    return _basics.ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    """False."""
    return _basics.ccl_built()
