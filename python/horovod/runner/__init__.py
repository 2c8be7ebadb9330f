"""Starts jobs from Python."""

from horovod.runner._call import run

__all__ = ["run"]
