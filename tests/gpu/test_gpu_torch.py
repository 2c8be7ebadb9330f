"""horovod.torch on the stand-ins, and the script that checks it on real GPUs."""

from gpu_jobs import HERE, NEWEST, nccl_library, passes, run_scenario
from support import Launch

GPU_CHECK = HERE.parents[1] / "scripts" / "gpu-check"


def test_the_adapter_orders_streams_and_keeps_tensors_alive():
    # PyTorch loads the real NCCL, so the stand-in has to be named.
    stand_ins = {"HVDRUN_NCCL_LIBRARY": nccl_library(NEWEST), "STANDIN_HOST_IS_DEVICE": 1}
    passes(run_scenario("torch_scenarios.py", 2, **stand_ins), 2)


def test_gpu_check_passes_its_rehearsal():
    with Launch([GPU_CHECK, "--cpu"], env={"OMP_NUM_THREADS": 1}) as launch:
        output = launch.finish(280).check().stdout
    for line in ("match the CPU's", "held-out accuracy", "rank 0 recovered", "training step, DDP"):
        assert line in output


def test_gpu_check_does_not_pass_without_a_gpu():
    with Launch([GPU_CHECK], env={"CUDA_VISIBLE_DEVICES": ""}) as launch:
        assert "sees no GPU" in launch.finish().check(2).stderr
