"""A pytest plugin that runs the body of a test on every rank of a real job.

    @pytest.mark.ranks("3", "2+1")  # Three ranks here; then on two test hosts.
    def test_sum():
        assert hvd.allreduce(1, op=hvd.Sum) == 3

Starting ranks takes seconds, so all the selected tests of one layout share a job, in which each
rank runs pytest on them. A failure ends that job, and the later tests get a new one. A test starts
with Horovod initialised. Without layouts, `ranks()` runs the test in this process, as a job of one.
A layout may end in variables for the ranks, as in "2 KERAS_BACKEND=jax".
"""

import gc
import json
import os
import sys
from pathlib import Path

import pytest

import horovod.numpy as hvd
from support import hvdrun

pytest.register_assert_rewrite("keras_reference", "torch_reference")

# Set on the ranks: the folder where they find their tests and leave the outcomes.
FOLDER = os.environ.pop("HVDRUN_TEST_FOLDER", None)
# None for a test that passed on all ranks, otherwise what went wrong.
outcomes = {}


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*layouts): runs on every rank of a job")


# The ranks find their tests by id, which lists parameters in the order of these hooks, so that
# order must not depend on how pytest found this plugin.
@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker and marker.args:
        metafunc.parametrize("layout", marker.args, indirect=True)


def layout_of(item):
    return item.callspec.params.get("layout") if hasattr(item, "callspec") else None


@pytest.fixture(autouse=True)
def layout(request):
    layout = layout_of(request.node)
    if layout and not FOLDER:
        if request.node.nodeid not in outcomes:
            run_job(request, layout)
    elif request.node.get_closest_marker("ranks"):
        # Optimizers that earlier tests left behind must be gone, and on all ranks alike.
        gc.collect()
        if FOLDER:
            gc.freeze()  # Keeps the next collection quick.
        hvd.init()
    return layout


@pytest.fixture
def small_models_pass_for_large(monkeypatch):
    """PyTorch: a bucket for every few parameters, and shared memory for all but the biases."""
    monkeypatch.setattr("horovod._buckets._SMALLEST_BUCKET", 1)
    monkeypatch.setattr("horovod.torch._shared_buffers._MIN_GRADIENT_BYTES", 100)
    monkeypatch.setattr("horovod.torch._shared_buffers._MIN_BLOCK_BYTES", 1)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if FOLDER or not layout_of(pyfuncitem):
        return None
    if outcomes[pyfuncitem.nodeid] is not None:
        pytest.fail(outcomes[pyfuncitem.nodeid], pytrace=False)
    return True


def companions(first):
    """The tests that share a job with `first`. Few slow ones fit within its deadline."""

    def kind(item):
        return layout_of(item), item.get_closest_marker("slow") is not None

    later = first.session.items[first.session.items.index(first) :]
    items = [item for item in later if kind(item) == kind(first)]
    return items[:20] if kind(first)[1] else items


def run_job(request, layout):
    """Runs the requesting test and its companions, until one fails."""
    items = companions(request.node)
    counts, *settings = layout.split()
    slots = [int(count) for count in counts.split("+")]
    variables = dict(setting.split("=") for setting in settings)
    launch, placement = hvdrun, ["-np", sum(slots)]
    if len(slots) > 1:
        launch = request.getfixturevalue("hosts").hvdrun
        placement += ["-H", ",".join(f"host{i + 1}:{count}" for i, count in enumerate(slots))]
    folder = request.getfixturevalue("tmp_path_factory").mktemp("job")
    (folder / "tests").write_text(json.dumps([item.nodeid for item in items]))
    result = launch(
        *placement,
        *(sys.executable, "-m", "pytest", "-qs", "--tb=short", "--timeout=200"),
        *("-p", "no:cacheprovider", *dict.fromkeys(item.path for item in items)),
        env={"HVDRUN_TEST_FOLDER": folder, "OMP_NUM_THREADS": 1, **variables},
        timeout=280,
    )
    if not (folder / "collected").exists():
        # No test is to blame, so another job for each would only fail in the same way.
        outcomes.update({item.nodeid: f"the ranks ran no test: {result}" for item in items})
        return
    passed = [(folder / f"passed.{rank}") for rank in range(sum(slots))]
    count = min(len(path.read_text()) if path.exists() else 0 for path in passed)
    if result.status != 0 or count < len(items):
        count = min(count, len(items) - 1)
        reports = [f"--- {p.name}\n{p.read_text()}" for p in sorted(folder.glob("failed.*"))]
        outcomes[items[count].nodeid] = "\n".join([*reports, str(result)])
    outcomes.update({item.nodeid: None for item in items[:count]})


if FOLDER:
    RANK = os.environ["HOROVOD_RANK"]

    def pytest_collection_modifyitems(items):
        by_name = {item.nodeid: item for item in items}
        items[:] = [by_name[name] for name in json.loads(Path(FOLDER, "tests").read_text())]
        Path(FOLDER, "collected").touch()

    def pytest_runtest_logreport(report):
        if not report.passed:
            Path(FOLDER, f"failed.{RANK}").write_text(f"{report.nodeid}\n{report.longreprtext}")
            os._exit(1)
        if report.when == "teardown":
            # No rank goes on to the next test, which might fail and end the job, before all have
            # recorded this one.
            with open(Path(FOLDER, f"passed.{RANK}"), "a") as file:
                file.write(".")
            hvd.init()
            hvd.barrier()
