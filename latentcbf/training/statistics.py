"""Confidence bounds and tests for failure rates.

The one-sided Clopper-Pearson bound for k failures in n episodes is the rate p at which k or fewer failures have
probability 1 − confidence. That is the root of I_p(k + 1, n − k) = confidence, where I is the regularized
incomplete beta function, which is also defined for fractional k and n.
"""

import math
from bisect import bisect_left
from statistics import NormalDist

BISECTION_STEPS = 50
MAX_FRACTION_TERMS = 10_000


def compute_incomplete_beta(x: float, a: float, b: float) -> float:
    """Return I_x(a, b) for 0 < x < 1, from its continued fraction by Lentz's method."""
    if x > (a + 1) / (a + b + 2):  # the fraction converges quickly only below this point
        return 1 - _evaluate_beta_fraction(1 - x, b, a)
    return _evaluate_beta_fraction(x, a, b)


def _evaluate_beta_fraction(x: float, a: float, b: float) -> float:
    fraction, numerator_ratio, denominator_ratio = 1.0, 1.0, 0.0
    for index in range(1, MAX_FRACTION_TERMS):
        m = index // 2
        coefficient = x * (-(a + m) * (a + b + m) if index % 2 else m * (b - m)) / ((a + index - 1) * (a + index))
        denominator_ratio = 1 / (1 + coefficient * denominator_ratio or 1e-300)
        numerator_ratio = 1 + coefficient / numerator_ratio or 1e-300
        fraction *= numerator_ratio * denominator_ratio
        if abs(numerator_ratio * denominator_ratio - 1) < 1e-14:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta) / (a * fraction)


def compute_failure_bound(failure_count: float, episode_count: float, confidence: float = 0.95) -> float:
    """Return the one-sided Clopper-Pearson upper bound on the failure rate. The counts may be fractional.

    The bound is 1 if every episode failed, or if `episode_count` is 0.
    """
    if not 0 <= failure_count <= episode_count < math.inf:
        raise ValueError(f"failure_count must be in [0, episode_count], got {failure_count} of {episode_count}")
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be in (0, 1), got {confidence}")
    if failure_count == episode_count:
        return 1.0
    lower, upper = 0.0, 1.0
    for _ in range(BISECTION_STEPS):
        midpoint = (lower + upper) / 2
        if compute_incomplete_beta(midpoint, failure_count + 1, episode_count - failure_count) < confidence:
            lower = midpoint
        else:
            upper = midpoint
    return upper


def compute_required_episode_count(failure_rate: float, max_bound: float, confidence: float = 0.95) -> int:
    """Return the fewest episodes whose failure bound is at most `max_bound`, if they fail at `failure_rate`."""
    if not 0 <= failure_rate < max_bound:
        raise ValueError(f"failure_rate must be in [0, max_bound), got {failure_rate} with max_bound {max_bound}")

    def is_sufficient(episode_count: int) -> bool:
        return compute_failure_bound(failure_rate * episode_count, episode_count, confidence) <= max_bound

    upper_count = 1
    while not is_sufficient(upper_count):
        upper_count *= 2
    return bisect_left(range(upper_count), True, key=is_sufficient)


def is_significantly_higher(
    rate: float, episode_count: float, reference_rate: float, reference_count: float, confidence: float = 0.95
) -> bool:
    """Return whether `rate` exceeds `reference_rate` in a one-sided, pooled two-proportion z-test."""
    if not (episode_count and reference_count):
        return False
    pooled_rate = (rate * episode_count + reference_rate * reference_count) / (episode_count + reference_count)
    variance = pooled_rate * (1 - pooled_rate) * (1 / episode_count + 1 / reference_count)
    return rate - reference_rate > NormalDist().inv_cdf(confidence) * math.sqrt(variance)
