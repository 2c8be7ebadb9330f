"""What a commit has saved when its collective fails."""

import pytest

import horovod.numpy as hvd
from horovod.common import _job
from horovod.common.elastic import ObjectState, _commits


@pytest.mark.parametrize(("uses_gpus", "kept"), [(False, "new"), (True, "old")])
def test_gpu_results_are_saved_only_once_all_ranks_confirm_them(monkeypatch, uses_gpus, kept):
    calls = []

    def fail(changes):
        calls.append("allreduce")
        raise hvd.HorovodInternalError("NCCL failed")

    hvd.init()
    state = ObjectState(value="old")
    state.value = "new"
    monkeypatch.setattr(_job, "gpu_waits", [lambda: calls.append("wait") or uses_gpus])
    monkeypatch.setattr(_commits, "agree_on_changes", fail)
    with pytest.raises(hvd.HorovodInternalError):
        state.commit()
    state.restore()
    assert (calls, state.value) == (["wait", "allreduce"], kept)
