"""Runs a training function on Spark's executors."""

from horovod.spark.runner import run, run_elastic

__all__ = ["run", "run_elastic"]
