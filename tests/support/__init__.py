"""What the tests share. A benchmark can use it too, with `tests/` on its `sys.path`."""

from .hosts import Hosts, why_no_hosts
from .launch import Launch, Result, hvdrun, is_running, start_hvdrun, wait_until
from .prerequisites import require

__all__ = [
    "Hosts",
    "Launch",
    "Result",
    "hvdrun",
    "is_running",
    "require",
    "start_hvdrun",
    "wait_until",
    "why_no_hosts",
]
