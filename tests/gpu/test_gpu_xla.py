"""The CUDA handler of horovod.jax on the stand-ins. JAX itself cannot run on them."""

from pathlib import Path

from gpu_jobs import passes, run_scenario, warnings_of

import horovod


def test_the_handler_uses_nccl_on_xlas_stream():
    installed = Path(horovod.__file__).parent / "lib" / "libhvd.so"
    scenario = "results_are_ordered_on_xlas_stream"
    result = run_scenario("xla_scenarios.py", 2, scenario, HVD_LIBRARY=installed)
    assert warnings_of(passes(result, 2)) == []
