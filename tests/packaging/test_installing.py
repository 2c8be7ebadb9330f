"""Each way of installing gives a working product outside the checkout."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
from support import Launch, hvdrun

import horovod

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path(horovod.__file__).parent
PI = "estimate pi as 3.141592654"


def run(*command, status=0, **options):
    with Launch(command, **options) as launch:
        return launch.finish(timeout=1500).check(status)


def build_examples(prefix, folder):
    run("cmake", "-S", ROOT / "examples/c", "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder)


def test_the_examples_build_against_the_installed_package(tmp_path):
    build_examples(PACKAGE, tmp_path)
    assert hvdrun("-np", 3, tmp_path / "estimate_pi").check().out(0) == [f"3 ranks {PI}"]
    assert hvdrun("-np", 2, tmp_path / "fit_line").check().out(0) == ["slope 3.000, offset -1.000"]


def test_the_library_exports_only_its_api_and_needs_only_the_c_library():
    library = PACKAGE / "lib/libhvd.so"
    symbols = run("nm", "-D", "--defined-only", "-j", library).stdout.split()
    assert "hvd_init" in symbols
    assert [name for name in symbols if not name.startswith("hvd_")] == []
    for binary in (library, Path(sys.executable).with_name("hvdrun")):
        lines = run("objdump", "-p", binary).stdout.splitlines()
        needed = [line.split()[1] for line in lines if "NEEDED" in line]
        system = ("libc.", "libm.", "libdl.", "librt.", "libpthread.", "ld-", "ld64.")
        assert [name for name in needed if not name.startswith(system)] == []


def test_a_missing_dependency_comes_with_the_command_that_installs_it(tmp_path):
    hide_boost = "-DCMAKE_DISABLE_FIND_PACKAGE_Boost=ON"
    result = run("cmake", "-S", ROOT, "-B", tmp_path, hide_boost, status=1)
    assert "sudo apt-get install libboost" in result.stderr


@pytest.fixture(autouse=True)
def builds_share_a_compiler_cache(monkeypatch):
    """Each build then sees its sources by the same relative paths, wherever pip puts them."""
    monkeypatch.setenv("CCACHE_BASEDIR", tempfile.gettempdir())
    monkeypatch.setenv("SKBUILD_BUILD_DIR", "build")


@pytest.fixture
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that changes count before their commit."""
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", f"--git-dir={folder}/.git", "-c", "user.name=test", "-c", "user.email=test"]
    run("git", "init", "-q", folder)
    run(*git, f"--work-tree={ROOT}", "add", "--all", cwd=ROOT)
    run(*git, f"--work-tree={ROOT}", "commit", "-qm", "copy", cwd=ROOT)
    run("git", "checkout", "-q", ".", cwd=folder)
    return folder


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("route", ["directory", "git", "wheel"])
def test_pip_installs(route, repository, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    source = f"git+file://{repository}" if route == "git" else repository
    if route == "wheel":
        run(programs / "pip", "wheel", "--no-deps", "-w", tmp_path, repository)
        (source,) = tmp_path.glob("hvdrun-*-cp39-abi3-*.whl")
    run(programs / "pip", "install", source)

    installed = run(programs / "pip", "list", "--format=freeze").stdout.split()
    names = {line.split("==")[0] for line in installed} - {"pip", "setuptools"}
    assert names == {"hvdrun", "cloudpickle"}
    run(programs / "pip", "install", "numpy")
    script = "import horovod.numpy as hvd; hvd.init(); print(hvd.allreduce(2, op=hvd.Sum))"
    options = {"cwd": tmp_path, "env": {"PATH": f"{programs}:{os.defpath}"}}
    for launcher in ("hvdrun", "horovodrun"):
        assert run(launcher, "-np", 2, "python", "-c", script, **options).out(1) == ["4"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_plain_cmake_installs_the_launcher_and_the_library(repository, tmp_path):
    prefix, build = tmp_path / "prefix", repository / "build"
    run("cmake", "-S", repository, "-B", build)
    run("cmake", "--build", build, "--parallel", len(os.sched_getaffinity(0)))
    run("cmake", "--install", build, "--prefix", prefix)
    build_examples(prefix, tmp_path / "examples")
    result = run(prefix / "bin/hvdrun", "-np", 2, tmp_path / "examples/estimate_pi")
    assert result.out(0) == [f"2 ranks {PI}"]
