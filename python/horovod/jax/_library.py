"""Loads python/xla, which needs nothing of XLA until it is called."""

import ctypes
from pathlib import Path

from horovod import _native

library = ctypes.CDLL(str(Path(_native.__file__).with_name("lib") / "libhvd_xla.so"))
