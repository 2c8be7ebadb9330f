"""Horovod's Python API on the hvdrun runtime."""

import os as _os

__version__ = "0.28.1"


def _refuse_upstream_horovod() -> None:
    """pip lets two distributions write into one package, which leaves a mixture of both."""
    site = _os.path.dirname(_os.path.dirname(_os.path.abspath(__file__)))
    for entry in _os.listdir(site):
        if entry.lower().startswith("horovod-") and entry.endswith((".dist-info", ".egg-info")):
            raise ImportError(
                f"hvdrun and Horovod ({entry}) are both installed in {site}, and share the package "
                "`horovod`. Run `pip uninstall -y horovod hvdrun`, then install hvdrun again."
            )


_refuse_upstream_horovod()

from horovod.runner import run  # noqa: E402

__all__ = ["run"]
