"""The kernel that scales and packs: the width of its accesses, and averages of 16-bit floats."""

import pytest
from gpu_jobs import passes, run_scenario, warnings_of


def run(ranks, *arguments, **env):
    result = run_scenario("kernel_scenarios.py", ranks, *arguments, STANDIN_GPUS=5, **env)
    assert warnings_of(passes(result, ranks)) == []


def test_packing_moves_16_bytes_at_a_time_whatever_the_sizes():
    run(2, "packing_is_wide")


def test_accesses_are_as_wide_as_the_addresses_allow():
    run(1, "every_alignment")


def test_the_stand_in_faults_on_a_misaligned_vector():
    run(1, "misaligned_vector")


@pytest.mark.parametrize(("ranks", "joined"), [(2, 0), (3, 0), (5, 0), (4, 1)])
def test_an_average_of_16_bit_floats_overflows_only_if_it_does_not_fit(ranks, joined):
    run(ranks, "large_averages", joined)


def test_nor_does_it_overflow_without_fusion():
    run(3, "large_averages", HOROVOD_FUSION_THRESHOLD=0)


def test_what_that_costs_small_values():
    run(4, "small_averages")


def test_a_large_reducescatter_is_scaled_in_pieces():
    run(2, "scaled_in_pieces", HOROVOD_FUSION_THRESHOLD=0)
