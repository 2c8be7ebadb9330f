"""Loads the native ops into TensorFlow."""

from __future__ import annotations

import ctypes
import os
from typing import Any

import tensorflow as tf

_PATH = os.path.join(os.path.dirname(os.path.dirname(__file__)), "lib", "libhvd_tensorflow.so")

# Has a function for each op, which TensorFlow generates.
ops: Any = tf.load_op_library(_PATH)

_library = ctypes.CDLL(_PATH)
_library.hvd_tensorflow_problem.restype = ctypes.c_char_p
if _problem := _library.hvd_tensorflow_problem():
    raise ImportError(f"hvdrun cannot use TensorFlow {tf.__version__}: {_problem.decode()}")

# If not, a collective holds one of TensorFlow's threads until it ends.
ASYNCHRONOUS = bool(_library.hvd_tensorflow_is_asynchronous())

# These read and set a counter of HorovodCountStep. A negative count removes it.
steps = _library.hvd_tensorflow_steps
set_steps = _library.hvd_tensorflow_set_steps
set_steps.restype = None
