"""What hvdrun loads into a worker is harmless."""

import ast
import subprocess
import sys

import pytest
from support import hvdrun

VIEW = """if True:
    import os, sys
    print(repr({
        "modules": sorted(sys.modules), "path": sys.path, "variable": os.getenv("PYTHONPATH"),
        "threads": len(os.listdir("/proc/self/task")), "hook": sys.excepthook is sys.__excepthook__,
        "own": getattr(sys.modules.get("sitecustomize"), "OWNER", None),
    }))
"""


def view(*command, **options):
    result = hvdrun(*command, "-c", VIEW, **options).check()
    assert not result.stderr
    return ast.literal_eval(result.out(0)[0])


@pytest.fixture(params=["with hvdrun", "without hvdrun"])
def python(request, tmp_path):
    if request.param == "with hvdrun":
        return sys.executable
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    return tmp_path / "other/bin/python"


@pytest.mark.parametrize("has_own", [False, True])
def test_a_python_differs_only_by_a_few_small_modules(python, has_own, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWNER = 'user'")
    variables = {"PYTHONPATH": f"{tmp_path}::more" if has_own else None}
    loaded, plain = view(python, env=variables), view("--no-inject", python, env=variables)
    added = set(loaded.pop("modules")) - set(plain.pop("modules"))
    assert loaded == plain and loaded["own"] == ("user" if has_own else None)
    ours = {name for name in added if name.partition(".")[0] not in sys.stdlib_module_names}
    assert ours - {"sitecustomize"} == {"_hvdrun"}


def test_an_error_in_the_users_sitecustomize_still_shows(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("1 / 0")
    result = hvdrun(python, "-c", "pass", env={"PYTHONPATH": tmp_path}).check()
    assert "ZeroDivisionError" in result.stderr


def test_it_is_loaded_behind_a_wrapper_that_replaces_the_search_path():
    assert "_hvdrun" in view("env", "PYTHONPATH=src", sys.executable, "-I")["modules"]


def test_a_ranks_children_and_other_programs_are_left_alone():
    parent = "import horovod, subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]])"
    assert view(sys.executable, "-c", parent) == view("--no-inject", sys.executable)
    result = hvdrun("printenv", "PYTHONPATH", env={"PYTHONPATH": "own"}).check()
    assert result.out(0) == ["own"]


@pytest.mark.slow
def test_a_script_that_gevent_has_patched_runs():
    script = """if True:
        from gevent import monkey
        monkey.patch_all()
        import time, torch.distributed as dist
        dist.init_process_group("gloo")
        time.sleep(2)
        print("awake")
    """
    assert hvdrun(sys.executable, "-c", script).check().out(0)[-1] == "awake"
