"""The variables under which Python workers find a machine with stand-in GPUs."""

import os

from gpu_jobs import HERE, NEWEST, nccl_library, standin_environment

STARTUP = """
import os
if "HOROVOD_RANK" in os.environ:
    import fake_torch_cuda
    fake_torch_cuda.install()
"""


def fake_machine(folder, gpus, nccl=NEWEST, startup=""):
    """Each Python process runs `startup` first. `folder` is for this machine's files."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(startup + STARTUP)
    return {
        **standin_environment(nccl),
        "PYTHONPATH": os.pathsep.join(map(str, [folder, HERE])),
        # PyTorch loads the real NCCL, so the stand-in has to be named.
        "HVDRUN_NCCL_LIBRARY": nccl_library(nccl),
        "STANDIN_DIR": folder,
        "STANDIN_GPUS": gpus,
        "STANDIN_HOST_IS_DEVICE": 1,
    }
