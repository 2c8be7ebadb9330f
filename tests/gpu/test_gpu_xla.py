"""The CUDA handler of horovod.jax on the stand-ins. JAX itself cannot run on them."""

from pathlib import Path

import pytest
from gpu_jobs import passes, run_scenario, warnings_of

import horovod


@pytest.mark.parametrize(
    "scenario",
    [
        "results_are_ordered_on_xlas_stream",
        "a_bucket_is_reduced_while_xlas_stream_goes_on",
        "a_start_waits_for_no_other_rank",
        "a_steady_step_waits_for_no_other_rank",
        "a_failure_leaves_no_bucket_in_flight",
        "a_run_that_xla_gave_up_does_not_disturb_the_next",
        "a_failing_callback_leaves_no_bucket_in_flight",
        "only_a_due_check_gets_the_samples",
        "a_moved_array_is_an_error",
    ],
)
def test_the_handler_on_nccl(scenario):
    installed = Path(horovod.__file__).parent / "lib" / "libhvd.so"
    result = run_scenario("xla_scenarios.py", 2, scenario, HVD_LIBRARY=installed)
    assert warnings_of(passes(result, 2)) == []
