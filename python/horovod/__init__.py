"""Horovod's Python API on the hvdrun runtime."""

__version__ = "0.28.1"
