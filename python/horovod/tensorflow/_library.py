"""Loads the native ops into TensorFlow."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import tensorflow as tf

_PATH = os.path.join(os.path.dirname(os.path.dirname(__file__)), "lib", "libhvd_tensorflow.so")

# TensorFlow generates a function for each op in this module.
ops: Any = tf.load_op_library(_PATH)

library = ctypes.CDLL(_PATH)
library.hvd_tensorflow_load_error.restype = ctypes.c_char_p
if _error := library.hvd_tensorflow_load_error():
    raise ImportError(f"hvdrun cannot use TensorFlow {tf.__version__}: {_error.decode()}")

# If this is false, a collective holds one of TensorFlow's threads until it ends.
ASYNCHRONOUS = bool(library.hvd_tensorflow_is_asynchronous())
