import math

import pytest

from latentcbf.training.statistics import (
    compute_failure_bound,
    compute_required_episode_count,
    is_significantly_higher,
)


@pytest.mark.parametrize(("failure_count", "episode_count"), [(0, 1), (0, 300), (1, 10), (15, 300), (99, 100)])
@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999])
def test_the_binomial_tail_at_the_bound_equals_the_significance_level(failure_count, episode_count, confidence):
    bound = compute_failure_bound(failure_count, episode_count, confidence)
    terms = (
        math.comb(episode_count, count) * bound**count * (1 - bound) ** (episode_count - count)
        for count in range(failure_count + 1)
    )
    assert sum(terms) == pytest.approx(1 - confidence, rel=1e-8)


def test_fractional_counts_match_the_closed_forms():
    assert compute_failure_bound(0, 12.5) == pytest.approx(1 - 0.05 ** (1 / 12.5))
    assert compute_failure_bound(2.5, 3.5) == pytest.approx(0.95 ** (1 / 3.5))
    assert compute_failure_bound(1, 50) < compute_failure_bound(1.5, 50) < compute_failure_bound(2, 50)


def test_limiting_counts():
    assert compute_failure_bound(0, 0) == compute_failure_bound(7, 7) == 1
    assert compute_failure_bound(5e5, 1e6) == pytest.approx(0.5 + 1.645 * 0.0005, abs=1e-5)


@pytest.mark.parametrize("arguments", [(-1, 5), (6, 5), (math.nan, 5), (1, 5, 1.0)])
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(ValueError, match="must be in"):
        compute_failure_bound(*arguments)


@pytest.mark.parametrize(("max_bound", "expected"), [(0.1, 29), (0.05, 59), (0.01, 299)])
def test_required_episode_counts_without_failures(max_bound, expected):
    assert compute_required_episode_count(0, max_bound) == expected


def test_a_difference_within_sampling_noise_is_not_significant():
    assert is_significantly_higher(3 / 300, 300, 0, 300)  # z = 1.74
    assert not is_significantly_higher(2 / 300, 300, 0, 300)  # z = 1.42
    assert not is_significantly_higher(0, 300, 0, 300)
