"""horovod.torch on the stand-ins."""

from gpu_jobs import NEWEST, nccl_library, passes, run_scenario


def test_the_adapter_orders_streams_and_keeps_tensors_alive():
    # PyTorch loads the real NCCL, so the stand-in has to be named.
    stand_ins = {"HVDRUN_NCCL_LIBRARY": nccl_library(NEWEST), "STANDIN_HOST_IS_DEVICE": 1}
    passes(run_scenario("torch_scenarios.py", 2, **stand_ins), 2)
