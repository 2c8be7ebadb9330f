"""What the tests share. A benchmark can use it too, with `tests/` on its `sys.path`."""

from pathlib import Path

from .hosts import Hosts, why_no_hosts
from .launch import Launch, Result, hvdrun, is_running, start_hvdrun, wait_until, without_py_spy
from .prerequisites import require

ROOT = Path(__file__).resolve().parents[2]

__all__ = [
    "ROOT",
    "Hosts",
    "Launch",
    "Result",
    "hvdrun",
    "is_running",
    "require",
    "start_hvdrun",
    "wait_until",
    "why_no_hosts",
    "without_py_spy",
]
