"""Lets the same tests run on PyTorch 1.9 and on the newest."""

import functools

import pytest
import torch

VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

# PyTorch 1.9 also compares strides, unless told not to.
assert_close = functools.partial(torch.testing.assert_close, check_stride=False)


def since(major, minor, feature):
    """Marks a test of something that PyTorch itself lacked before that release."""
    reason = f"PyTorch has {feature} from {major}.{minor}"
    return pytest.mark.skipif((major, minor) > VERSION, reason=reason)
