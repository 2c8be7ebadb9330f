"""Each way of installing gives a working product outside the checkout."""

import os
import sys
from pathlib import Path

import pytest
from installing import run
from support import ROOT, hvdrun

import horovod

PACKAGE = Path(horovod.__file__).parent
PI = "estimate pi as 3.141592654"


def build_examples(prefix, folder, project=ROOT, run=run):
    run("cmake", "-S", project / "examples/c", "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}")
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


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("route", ["directory", "git"])
def test_pip_builds_with_the_systems_libraries(route, user):
    project = user.copy_of_the_project()
    user.install_and_train(f"git+file://{project}" if route == "git" else project)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_plain_cmake_installs_the_launcher_and_the_library(user):
    project, prefix, examples = user.copy_of_the_project(), user.new_folder(), user.new_folder()
    build = project / "build"
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", len(os.sched_getaffinity(0)))
    user.run("cmake", "-S", project, "-B", build)
    user.run("cmake", "--build", build, "--parallel", jobs)
    user.run("cmake", "--install", build, "--prefix", prefix)
    build_examples(prefix, examples, project, user.run)
    result = user.run(prefix / "bin/hvdrun", "-np", 2, examples / "estimate_pi")
    assert result.out(0) == [f"2 ranks {PI}"]
