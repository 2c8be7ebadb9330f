"""Finding NVIDIA's libraries, and checking our declarations and PTX with NVIDIA's own files."""

import functools
import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gpu_jobs import (
    MIDDLE,
    OLDEST,
    RUNTIME,
    STANDINS,
    nccl_library,
    passes,
    run_scenario,
    standin_environment,
)
from support import ROOT, Launch, hvdrun

DECLARATIONS = "runtime/gpu/libraries"
# PyTorch's wheel brings all of these, so no toolkit is needed.
PACKAGES = Path(importlib.util.find_spec("torch").origin).parents[1]
REAL_NCCL = PACKAGES / "nvidia" / "nccl" / "lib" / "libnccl.so.2"
TRITON_TOOLKIT = PACKAGES / "triton" / "backends" / "nvidia"

FIND = """
import ctypes, sys
for preloaded in sys.argv[3:]:
    ctypes.CDLL(preloaded)
text = ctypes.c_char_p()
version = getattr(ctypes.CDLL(sys.argv[1]), "hvd_find_" + sys.argv[2])(ctypes.byref(text))
print(version, text.value.decode())
"""


def python(code, *arguments, **env):
    with Launch([sys.executable, "-c", code, *arguments], env=env) as launch:
        return launch.finish().check().stdout.strip()


def declared(header, table):
    """The names in one of our tables of functions."""
    text = (ROOT / DECLARATIONS / header).read_text()
    names = re.findall(r"X\((\w+),", text.partition(f"#define {table}(X)")[2].partition("\n\n")[0])
    assert names
    return names


def test_the_real_nccl_loads_and_has_every_symbol():
    found = python(FIND, RUNTIME, "nccl", HVDRUN_NCCL_LIBRARY=REAL_NCCL)
    assert re.fullmatch(rf"2\d{{4}} 2\.\d+\.\d+ \({re.escape(str(REAL_NCCL))}\)", found)
    optional = declared("nccl_api.h", "HVD_NCCL_OPTIONAL_FUNCTIONS")
    code = "import ctypes, sys; [ctypes.CDLL(sys.argv[1])[name] for name in sys.argv[2:]]"
    python(code, REAL_NCCL, *optional)


def test_the_real_nvtx_loads():
    (library,) = PACKAGES.glob("nvidia/*/lib/libnvtx3interop.so.1")
    path = f"{standin_environment()['LD_LIBRARY_PATH']}:{library.parent}"
    env = {"LD_LIBRARY_PATH": path, "HOROVOD_LOG_LEVEL": "debug"}
    result = passes(run_scenario("life_scenarios.py", 1, "one_sum", **env), 1)
    assert "NVTX ranges go to" in result.stdout


def test_nccl_is_chosen_by_override_then_loaded_copy_then_wheel_then_search_path(tmp_path):
    runtime = tmp_path / "horovod" / "lib" / "libhvd.so"
    runtime.parent.mkdir(parents=True)
    shutil.copy(RUNTIME, runtime)

    def version(*preloaded, **env):
        return python(FIND, runtime, "nccl", *preloaded, **standin_environment(), **env).split()[1]

    assert version() == "2.28.9"
    wheel = tmp_path / "nvidia" / "nccl" / "lib"
    wheel.mkdir(parents=True)
    shutil.copy(nccl_library(MIDDLE), wheel)
    assert version() == "2.19.3"
    assert version(nccl_library(OLDEST)) == "2.8.3"
    assert version(nccl_library(OLDEST), HVDRUN_NCCL_LIBRARY=nccl_library(MIDDLE)) == "2.19.3"


def test_a_library_that_is_not_nccl_is_named():
    wrong = STANDINS / "nvtx" / "libnvToolsExt.so.1"
    found = python(FIND, RUNTIME, "nccl", HVDRUN_NCCL_LIBRARY=wrong)
    assert found == f"0 {wrong} has no ncclGetVersion, so it is too old or not the right library"


def test_cpu_work_and_questions_load_neither_library():
    code = """
import horovod.numpy as hvd
hvd.init()
hvd.allreduce(1)
maps = lambda: open("/proc/self/maps").read()
print(hvd.cuda_built(), hvd.nccl_built() > 0, "libcuda" in maps(), "libnccl" in maps())
"""
    assert python(code, **standin_environment()) == "True True False False"
    hidden = {**standin_environment(), "STANDIN_GPUS": 0, "HVDRUN_NCCL_LIBRARY": "/nonexistent"}
    assert python(code, **hidden) == "False False False False"


def test_check_build_says_what_was_found():
    env = {**standin_environment(), "HVDRUN_NCCL_LIBRARY": nccl_library(MIDDLE)}
    text = hvdrun("--check-build", env=env).check().stdout
    assert text.startswith("Horovod v0.28.1:\n\nAvailable Frameworks:\n    [X] TensorFlow\n")
    assert "    [X] PyTorch\n" in text
    assert "Available Tensor Operations:\n    [X] NCCL\n    [ ] DDL\n    [ ] CCL\n" in text
    assert f"CUDA driver: CUDA 12.4 with 4 GPUs ({STANDINS}/cuda/libcuda.so.1)\n" in text
    assert text.endswith(f"NCCL: 2.19.3 ({nccl_library(MIDDLE)})\n")


def test_check_build_says_why_not():
    env = {**standin_environment(), "STANDIN_GPUS": 0, "HVDRUN_NCCL_LIBRARY": "/nonexistent"}
    hide = "sys.modules.update(torch=None, tensorflow=None, jax=None)"
    code = f"import sys, horovod._check_build as c; {hide}; print(c.report())"
    text = python(code, **env)
    assert "[ ] TensorFlow\n    [ ] PyTorch" in text
    assert "[ ] NCCL" in text
    assert "CUDA driver: not available (cuInit failed: no CUDA-capable device" in text
    assert "NCCL: not available (/nonexistent: cannot open shared object file" in text


def test_the_wheel_holds_no_stand_in_and_links_nothing_of_nvidias():
    libraries = [file for file in importlib.metadata.files("hvdrun") if ".so" in file.suffixes]
    assert sorted(file.name for file in libraries) == [
        "_native.abi3.so",
        "libhvd.so",
        "libhvd_tensorflow.so",
        "libhvd_xla.so",
    ]
    for file in libraries:
        needed = subprocess.check_output(["readelf", "-d", file.locate()], text=True)
        assert not re.search("libcu|libnccl|libnv", needed)


@pytest.mark.parametrize(
    ("header", "right", "wrong", "complaint"),
    [
        ("nccl_api.h", "", "", None),
        ("nccl_api.h", "Recv, int, void*, size_t", "Recv, int, void*, int", "ncclRecv"),
        ("nccl_api.h", "sum, product, max, min", "sum, product, min, max", "ncclMax"),
        ("cuda_api.h", "Record, EventHandle, Stream", "Record, Stream, Stream", "cuEventRecord"),
    ],
)
def test_declarations_are_compared_with_the_headers(tmp_path, header, right, wrong, complaint):
    text = (ROOT / DECLARATIONS / header).read_text()
    assert right in text
    (tmp_path / DECLARATIONS).mkdir(parents=True)
    (tmp_path / DECLARATIONS / header).write_text(text.replace(right, wrong))
    command = ["c++", "-std=c++20", "-fsyntax-only", "-DHVD_CHECK_CUDA", "-DHVD_CHECK_NCCL"]
    command += ["-I", tmp_path, "-I", ROOT, ROOT / DECLARATIONS / "check_declarations.cpp"]
    for folder in [*PACKAGES.glob("nvidia/*/include"), TRITON_TOOLKIT / "include"]:
        command += ["-isystem", folder]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode == 0) == (complaint is None), result.stderr
    assert (complaint or "") in result.stderr


@pytest.mark.parametrize("toolkit", [True, False])
def test_the_build_checks_declarations_only_where_there_are_headers(tmp_path, toolkit):
    options = ["-DCMAKE_FIND_ROOT_PATH=/nonexistent", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
    # Those options hide every header, and only CUDA's should be missing.
    options.append("-DCRYPTO_HEADERS=/usr/include")
    if toolkit:
        options.append(f"-DHVDRUN_CUDA_INCLUDE_DIR={TRITON_TOOLKIT / 'include'}")
    run = functools.partial(subprocess.check_output, text=True, timeout=120)
    run(["cmake", "-GNinja", "-S", ROOT, "-B", tmp_path, "-DHVDRUN_LAUNCHER=OFF", *options])
    target = "runtime/gpu/CMakeFiles/hvd_gpu.dir/libraries/check_declarations.cpp.o"
    assert ("-DHVD_CHECK_CUDA" in run(["ninja", "-v", "-C", tmp_path, target])) == toolkit
    # It adds no code, so the library is the same either way.
    assert " T " not in run(["nm", tmp_path / target]).upper()


def test_nvidias_assembler_accepts_the_ptx_and_keeps_its_wide_accesses(tmp_path):
    ptx = tmp_path / "module.ptx"
    passes(run_scenario("life_scenarios.py", 1, "one_sum", STANDIN_PTX_FILE=ptx), 1)
    for architecture in ("sm_75", "sm_90", "sm_120"):
        command = [TRITON_TOOLKIT / "bin" / "ptxas", "--warning-as-error", "-arch", architecture]
        subprocess.run([*command, ptx, "-o", tmp_path / "module.cubin"], check=True, timeout=120)
        command = [TRITON_TOOLKIT / "bin" / "nvdisasm", "--print-code", tmp_path / "module.cubin"]
        code = subprocess.check_output(command, text=True, timeout=120)
        kernels = re.split(r"\.section\s+\.text\.", code)[1:]
        assert len(kernels) == 5
        for kernel in kernels:
            assert re.search(r"LDG\.E\.128", kernel) and re.search(r"STG\.E\.128", kernel)
            # Indexing the table must not copy it to each thread's local memory.
            assert not re.search(r"\b(LDL|STL)\b", kernel)
