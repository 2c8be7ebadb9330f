"""The files that scripts/release makes, on this system and on the oldest that they are for."""

import email
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from installing import run
from support import ROOT, require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def project(user):
    require(shutil.which("micromamba"), "micromamba")
    project = user.copy_of_the_project()
    user.run(project / "scripts/release")
    return project


@pytest.fixture(scope="module")
def wheel(project):
    (path,) = project.glob("dist/hvdrun-*-cp39-abi3-manylinux_2_28_*.whl")
    return path


@pytest.fixture(scope="module")
def sdist(project):
    (path,) = project.glob("dist/hvdrun-*.tar.gz")
    return path


@pytest.fixture(scope="module")
def toolchain(project, user):
    return user.cache / "release-toolchain"


@pytest.fixture(scope="module")
def old_system(project, toolchain, user):
    """Starts a command in a root whose only system libraries are those of glibc 2.28."""
    tools = user.cache / "old-system"
    script = 'source "$0"/scripts/lib/environment.sh; need_conda_packages "$@"'
    # NumPy's wheel needs libstdc++, and finds it beside Python.
    packages = ["bash", "bubblewrap", "coreutils", "sed", "libstdcxx", "python=3.9"]
    user.run("bash", "-c", script, project, tools, *packages, env={"CONDA_OVERRIDE_GLIBC": "2.28"})
    (sysroot,) = toolchain.glob("*-conda-linux-gnu/sysroot")
    command = [tools / "bin/bwrap", "--die-with-parent", "--dev", "/dev", "--tmpfs", "/tmp"]
    for name in ("/lib", "/lib64"):
        command += ["--ro-bind", sysroot / "lib64", name]
    command += ["--symlink", tools / "bin", "/usr/bin"]
    for name in ("/bin/sh", "/bin/bash"):
        command += ["--symlink", tools / "bin/bash", name]
    for folder in ("/etc", "/proc", "/sys", user.home, user.folder):
        command += ["--bind", folder, folder]
    script = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    assert user.run(*command, tools / "bin/python", "-c", script).stdout == "glibc 2.28\n"
    return command


def test_the_wheel_trains(user, wheel):
    user.install_and_train(wheel)


def test_the_sdist_builds_with_the_systems_libraries(user, sdist):
    user.install_and_train(sdist)


def test_the_wheel_trains_on_the_oldest_glibc_and_python(user, wheel, toolchain, old_system):
    # The wheel must not lean on what built it, so Python comes from elsewhere and that is hidden.
    python = user.cache / "old-system/bin/python"
    user.install_and_train(wheel, python, inside=[*old_system, "--tmpfs", toolchain])


def test_the_sdist_builds_from_conda_forge_on_the_oldest_glibc(user, sdist, toolchain, old_system):
    env = {"PATH": user.path(toolchain / "bin"), "CMAKE_PREFIX_PATH": toolchain}
    user.install_and_train(sdist, toolchain / "bin/python", inside=old_system, env=env)


@pytest.mark.parametrize("option", ["--prefix", "--target"])
def test_the_executable_finds_its_own_libraries_before_a_modules(option, user, wheel, toolchain):
    prefix, module = user.new_folder(), user.new_folder()
    user.run(toolchain / "bin/pip", "install", "--no-deps", option, prefix, wheel)
    for library in (prefix / "libexec/hvdrun").iterdir():
        for name in (library.name, library.name.replace("-hvdrun", "")):
            (module / name).write_text("not a library")
    (module / "hvdrun").symlink_to(prefix / "bin/hvdrun")
    result = user.run(module / "hvdrun", "-np", 1, "echo", "ran", env={"LD_LIBRARY_PATH": module})
    assert result.out(0) == ["ran"]


def test_the_wheel_has_the_licences_and_no_path_of_its_toolchain(wheel, toolchain):
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    (info,) = (Path(name).parent for name in files if name.endswith(".dist-info/METADATA"))
    licences = email.message_from_bytes(files[f"{info}/METADATA"]).get_all("License-File")
    assert all(files[f"{info}/licenses/{name}"] for name in licences)
    # Shared, static and header-only.
    expected = {"libgrpc", "openssl", "libstdcxx", "icu", "libboost-headers", "spdlog", "fmt"}
    expected |= {"nlohmann_json", "dygraphs"}
    assert not [name for name in files if "libicudata" in name]
    assert expected <= {Path(name).parent.name for name in licences}
    assert [name for name, content in files.items() if bytes(toolchain) in content] == []


@pytest.fixture(scope="module")
def beside_the_frameworks(wheel, tmp_path_factory):
    """The programs of an environment with the wheel, which borrows this one's other packages."""
    venv = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": venv}))
    ours = sysconfig.get_path("purelib")
    borrowed = [path for path in sys.path if path.endswith("site-packages") and path != ours]
    (site / "packages.pth").write_text("\n".join(borrowed))
    run(venv / "bin/python", "-m", "pip", "install", "--no-deps", wheel)
    return venv / "bin"


@pytest.mark.parametrize("framework", ["pytorch", "tensorflow", "jax"])
def test_the_wheel_trains_with_the_frameworks(framework, beside_the_frameworks):
    example = ROOT / "examples" / framework / "train.py"
    result = run(
        beside_the_frameworks / "hvdrun", "-np", 2, beside_the_frameworks / "python", example
    )
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", result.stdout)[1]) > 94


def test_the_wheels_tensorflow_kernels_are_asynchronous(beside_the_frameworks):
    script = "from horovod.tensorflow._library import ASYNCHRONOUS; print(ASYNCHRONOUS)"
    assert run(beside_the_frameworks / "python", "-c", script).stdout == "True\n"
