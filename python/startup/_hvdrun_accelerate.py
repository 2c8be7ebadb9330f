"""Keeps Accelerate, and so Transformers, from training alone in each of hvdrun's workers.

Accelerate ignores torchrun's variables unless PyTorch finds a GPU or the script asks for the CPU.
ACCELERATE_USE_CPU would mend that, but only the worker's own PyTorch knows whether there is a
device that the variable would leave idle. So hvdrun.pth runs install() when a worker's Python
starts. This module is outside the package because scripts for Horovod are known by importing that.
"""

from __future__ import annotations

import functools
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False  # Importing typing would slow the start of every worker.
if TYPE_CHECKING:
    from typing import Any


def _join_other_ranks(partial_state: Any) -> None:
    plain_init = partial_state.__init__

    @functools.wraps(plain_init)
    def init(state: Any, cpu: bool = False, **kwargs: Any) -> None:
        plain_init(state, cpu, **kwargs)
        if state.num_processes > 1 or "horovod" in sys.modules:
            return
        if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE") or 1) > 1:
            state._reset_state()
            plain_init(state, True, **kwargs)
        elif os.environ.get("HOROVOD_ELASTIC") == "1":
            raise RuntimeError(
                "Accelerate cannot follow the changing ranks of an elastic job, so each worker "
                "would train alone. Give hvdrun -np and --restarts in place of --min-np, --max-np "
                "and --host-discovery-script. If Horovod combines the ranks, import it earlier"
            )

    partial_state.__init__ = init


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "accelerate.state" else None
        if spec is not None:
            loader: Any = spec.loader
            plain_exec = loader.exec_module

            def exec_module(module: Any) -> None:
                plain_exec(module)
                _join_other_ranks(module.PartialState)

            loader.exec_module = exec_module
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
