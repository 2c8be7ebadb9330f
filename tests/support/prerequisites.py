import os


def require(condition, what):
    """Skips the test unless `condition` holds. With CI=true it fails instead."""
    import pytest

    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"a prerequisite is missing: {what}")
    pytest.skip(f"needs {what}")
