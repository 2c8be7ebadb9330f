import pytest
from support.digits_example import assert_same_weights, train

pytest.importorskip("mxnet", reason="MXNet needs an old NumPy: scripts/test old torch1.9")


def test_two_ranks_match_one_process(tmp_path):
    weights, result = train("mxnet", tmp_path, "hvdrun", "-np", 2)
    assert "2 ranks" in result.stdout
    assert_same_weights(weights, train("mxnet", tmp_path)[0])
