import pytest
from job_commands import jobs
from support import hvdrun


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """The directory of this test's own jobs. None of them outlives it."""
    monkeypatch.setenv("HVDRUN_STATE_DIR", str(tmp_path / "state"))
    yield tmp_path / "state/jobs"
    for job in jobs():
        if job["detached"] and job["ended"] is None:
            hvdrun("stop", "--force", job["id"])
