"""Finds the hvdrun executable that was installed with this package."""

from __future__ import annotations

import importlib.metadata
import os
import shutil
from pathlib import Path


def find() -> str:
    """Prefers the installer's record to PATH, which in a notebook often lacks the environment."""
    site = Path(__file__).parents[2]
    for distribution in importlib.metadata.distributions(name="hvdrun", path=[str(site)]):
        for file in distribution.files or ():
            path = os.path.normpath(site / file)
            if file.name == "hvdrun" and os.access(path, os.X_OK):
                return path
    # `pip install --target` records the wrong place.
    found = shutil.which("hvdrun", path=str(site / "bin")) or shutil.which("hvdrun")
    if found is None:
        raise RuntimeError("the hvdrun executable is missing; reinstall the hvdrun package")
    return found
