"""Order, lifetimes and failures on the GPU path, and proof that the stand-ins notice mistakes."""

import re

import pytest
from gpu_jobs import (
    MIDDLE,
    NEWEST,
    OLDEST,
    STANDINS,
    VERSIONS,
    passes,
    run_scenario,
    standin_environment,
)

# No test waits this out, so whatever depends on it fails by the test's own deadline.
NEVER = {"HOROVOD_GLOO_TIMEOUT_SECONDS": 1000}


def start(ranks, *arguments, **options):
    return run_scenario("life_scenarios.py", ranks, *arguments, **{**NEVER, **options})


def run(ranks, *arguments, **options):
    return passes(start(ranks, *arguments, **options), ranks)


@pytest.mark.parametrize("nccl", VERSIONS)
def test_gradients_are_averaged_without_the_host_waiting_for_the_device(nccl):
    dtypes = ["float32", "float16", "float64"] + ([] if nccl == OLDEST else ["bfloat16"])
    assert run(2, "streams", *dtypes, nccl=nccl).stderr == ""


def test_a_bucket_does_not_wait_for_the_inputs_of_the_next():
    run(2, "buckets_overlap")


def test_a_group_may_have_one_tensor_twice():
    run(2, "tied_tensors")


def test_a_result_outlives_its_handle_until_it_is_copied():
    run(2, "result_memory")


@pytest.mark.parametrize("nccl", [MIDDLE, 22501, NEWEST])
def test_communicators_keep_one_order(nccl):
    run(3, "two_communicators", nccl=nccl)
    run(3, "threads", nccl=nccl)


def test_two_communicators_whose_every_launch_is_deferred():
    run(3, "threads", nccl=22501, NCCL_COMM_BLOCKING=0)


@pytest.mark.parametrize("nccl", VERSIONS)
def test_launches_make_no_threads(nccl):
    run(2, "launches_make_no_threads", nccl=nccl)


@pytest.mark.parametrize(
    ("mutant", "scenario", "symptom"),
    [
        ("no_input_wait", (2, "streams", "float32"), "wrong numbers"),
        ("no_output_wait", (2, "streams", "float32"), "wrong numbers"),
        ("early_release", (2, "result_memory"), "wrong numbers"),
        ("swapped_order", (3, "two_communicators"), "NCCL has made no progress"),
    ],
)
def test_the_scenarios_above_catch_a_runtime_with_a_mistake(mutant, scenario, symptom):
    result = start(
        *scenario,
        HVD_LIBRARY=STANDINS / "mutants" / f"lib{mutant}.so",
        HOROVOD_STALL_CHECK_TIME_SECONDS=3,
        HOROVOD_STALL_SHUTDOWN_TIME_SECONDS=3,
    )
    assert result.status == 1, result
    assert symptom in result.stderr


@pytest.mark.parametrize("nccl", [OLDEST, NEWEST])
def test_shutdown_and_init_leak_nothing(nccl):
    run(3, "cycles", nccl=nccl)


@pytest.mark.parametrize("nccl", [OLDEST, NEWEST])
def test_leaving_after_the_last_operation_costs_the_others_nothing(nccl):
    assert "has shut down" in run(3, "leave_at_once", nccl=nccl).out(1)[0]
    assert "has shut down" in run(3, "leave_set_at_once", nccl=nccl).out(2)[0]


def test_leaving_does_not_wait_for_a_rank_that_is_busy_with_other_things(tmp_path):
    run(2, "leave_an_idle_rank", tmp_path / "left")


def test_shutting_down_with_operations_pending():
    run(3, "leave_with_work_pending", HOROVOD_GLOO_TIMEOUT_SECONDS=4)


def test_shutdown_waits_for_a_slow_gpu_only_for_the_failure_timeout():
    result = start(2, "leave_a_gpu_behind", HOROVOD_GLOO_TIMEOUT_SECONDS=2).check(1)
    assert "last operations did not finish within 2 s" in result.out(1)[0]


@pytest.mark.parametrize("scenario", ["threads", "leave_at_once", "leave_set_at_once"])
def test_on_two_hosts(hosts, scenario):
    run(3, scenario, hosts=hosts)


def test_a_forked_child_leaves_the_gpu_alone():
    run(2, "forked_child")


def test_misuse_is_refused_and_harms_nothing():
    run(2, "misuse")


@pytest.mark.parametrize(
    ("nccl", "fault", "reason"),
    [
        (OLDEST, "network_error", "NCCL 2.8.3 reports unhandled system error"),
        (MIDDLE, "network_error", "network error: NET/IB: Got completion with error 12"),
        (NEWEST, "network_error", "network error: NET/IB: Got completion with error 12"),
        (OLDEST, "call_error", "unhandled system error: NCCL_DEBUG=WARN shows more"),
        (NEWEST, "call_error", "unhandled system error: Call to ibv_reg_mr failed"),
        (MIDDLE, "init_error", "Connection refused"),
        (NEWEST, "out_of_memory", "cannot allocate 98304 bytes of GPU memory"),
    ],
)
def test_an_error_reaches_all_ranks_with_its_reason_and_they_can_start_again(nccl, fault, reason):
    result = run(3, "fault", fault, nccl=nccl)
    for rank in range(3):
        assert re.search(r"rank 1 on \S+, in \w+\.doomed: ", result.out(rank)[0]), result
        assert reason in result.out(rank)[0]


def test_a_gpu_that_the_program_has_broken_is_named_on_all_ranks():
    result = start(2, "broken_context").check(1)
    for rank in range(2):
        assert re.search("rank 1 on .*an illegal memory access", result.out(rank)[0]), result


@pytest.mark.parametrize("fault", ["hang", "init_hang"])
def test_a_silent_hang_is_reported_and_then_ended(fault):
    limits = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 2, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 3}
    result = run(3, "fault", fault, **limits)
    assert re.search(r"W .*rank \d on \S+, in allreduce.doomed: NCCL has made no", result.stderr)
    assert "All its ranks' GPUs have reached it" in result.stderr
    assert all("NCCL has made no progress" in result.out(rank)[0] for rank in range(3))


@pytest.mark.parametrize(
    ("nccl", "when"),
    [
        *((version, "running") for version in (OLDEST, MIDDLE, NEWEST)),
        *((version, "starting") for version in (OLDEST, 21803, NEWEST)),
        *((version, "connecting") for version in (21803, NEWEST)),
    ],
)
def test_a_dead_peer_is_named(nccl, when):
    result = start(3, "dead_peer", when, nccl=nccl).check(137)
    for rank in (0, 2):
        reason, end = result.out(rank)
        assert "rank 1" in reason
        assert "NCCL" not in reason
        assert end == "done"


def test_an_old_nccl_that_is_stuck_connecting_to_a_dead_peer_gets_its_worker_killed():
    result = start(3, "dead_peer", "connecting", nccl=OLDEST, HOROVOD_GLOO_TIMEOUT_SECONDS=4)
    assert re.search("NCCL could not be aborted.*rank 1", result.check(137).stderr), result


def test_a_program_that_never_hears_of_its_spoilt_results_does_not_exit_with_0():
    result = start(2, "unaware").check(1)
    assert re.search("exiting with status 1, because .* NET/IB", result.stderr), result


def test_a_hang_inside_nccl_names_the_rank_whose_gpu_is_behind():
    limits = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 1, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 2}
    report = start(3, "busy_gpu", **limits).stderr
    assert re.search(r"'allreduce.late' has waited \d s on ranks 0, 2", report), report
    assert re.search(r"rank 1 on \S+ has submitted it, but its GPU is still busy", report), report


def test_the_job_ends_when_no_rank_can_abort():
    result = start(2, "stuck", nccl=OLDEST, HOROVOD_GLOO_TIMEOUT_SECONDS=4)
    assert result.status == 137, result
    assert any("NCCL could not be aborted" in line for line in result.messages), result


@pytest.mark.parametrize("disabled", [0, 1])
def test_nvtx_ranges(disabled):
    path = f"{standin_environment()['LD_LIBRARY_PATH']}:{STANDINS / 'nvtx'}"
    result = run(2, "one_sum", LD_LIBRARY_PATH=path, HOROVOD_DISABLE_NVTX_RANGES=disabled)
    assert result.err(0) == ([] if disabled else ["NVTX start 1 allreduce.only", "NVTX end 1"])
