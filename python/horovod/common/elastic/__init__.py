"""Elastic training, for any framework: state that is committed, and the loop that recovers it."""

from horovod.common.elastic._loop import run_fn
from horovod.common.elastic._state import ObjectState, State

__all__ = ["ObjectState", "State", "run_fn"]
