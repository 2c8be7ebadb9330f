"""What a PyTorch step costs the host, counted on the stand-ins."""

from gpu_jobs import NEWEST, nccl_library, passes, run_scenario, warnings_of


def run(*scenarios, **env):
    env.update(HVDRUN_NCCL_LIBRARY=nccl_library(NEWEST), STANDIN_HOST_IS_DEVICE=1)
    result = passes(run_scenario("step_scenarios.py", 2, *scenarios, **env), 2)
    assert warnings_of(result) == []


def test_a_steady_step_meets_the_other_hosts_once_and_never_reads_the_device():
    run("steady_steps", "batch_norm_layouts")


def test_without_launching_ahead_a_step_does_both():
    run("the_counts_notice_waits", HVDRUN_LAUNCH_AHEAD=0)


def test_a_rank_that_departs_gives_right_numbers_or_the_mismatch():
    run("branches", "no_batch", "one_rank_edits_before_the_scaler")
    run("late_leftovers", "a_blocking_call_departs", "edits_that_differ")
