"""Runs examples/pytorch/train.py as it is."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import io
import json
import re
import runpy
import sys
from typing import Any

import torch

import horovod.torch as hvd
from gpu_check.installation import EXAMPLE, PACKED
from gpu_check.ranks.context import Context, note, require


def _load_digits(return_X_y: bool) -> tuple[Any, Any]:
    data = json.loads((PACKED / "digits.json").read_text())
    return data["pixels"], data["digits"]


def _supply_digits() -> None:
    """Gives the example the packed copy of scikit-learn's data, under scikit-learn's names."""
    for name in ("sklearn", "sklearn.datasets"):
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(sys.modules["sklearn.datasets"])["load_digits"] = _load_digits


def train(context: Context) -> None:
    if PACKED.is_dir():
        _supply_digits()
    sys.argv = [str(EXAMPLE)] if context.on_gpu else [str(EXAMPLE), "--no-cuda"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    if context.on_gpu:
        require(torch.cuda.max_memory_allocated() > 0, "the example did not use the GPU")
    if hvd.rank() == 0:
        found = re.search(r"accuracy: ([\d.]+)%", output.getvalue())
        accuracy = float(found[1]) if found else 0
        note(output.getvalue().strip(), accuracy=accuracy)
        require(accuracy >= 95, "it did not learn")
