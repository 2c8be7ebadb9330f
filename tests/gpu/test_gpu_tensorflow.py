"""horovod.tensorflow on the stand-ins."""

from gpu_jobs import NEWEST, nccl_library, passes, run_scenario, warnings_of


def test_the_kernels_wait_for_the_gpu_and_use_nccl():
    stand_ins = {"HVDRUN_NCCL_LIBRARY": nccl_library(NEWEST), "STANDIN_HOST_IS_DEVICE": 1}
    result = passes(run_scenario("tensorflow_scenarios.py", 2, timeout=280, **stand_ins), 2)
    assert warnings_of(result) == []
