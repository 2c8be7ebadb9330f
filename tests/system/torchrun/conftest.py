import contextlib

import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty home directory, and so no secret."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HVDRUN_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "home"


@pytest.fixture
def node(hosts, tmp_path):
    """`node(2, ...)` starts hvdrun on host2. The test's end stops all that it has started."""
    with contextlib.ExitStack() as stack:

        def start(number, *arguments, among=hosts, **options):
            launch = among.start_hvdrun(
                *arguments, on=f"host{number}", **{"cwd": tmp_path, **options}
            )
            return stack.enter_context(launch)

        yield start
