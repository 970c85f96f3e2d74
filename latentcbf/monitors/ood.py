"""Make the constraint stricter where the robot is out of distribution."""

from torch import Tensor


def compute_ood_threshold_increase(ood_distance: Tensor, distance_threshold: float) -> Tensor:
    """Return the increase of ε, as a fraction of the value scale. It is 0 at `distance_threshold`, and 1 at twice that.

    The threshold applies to 1 + `ood_distance`.
    """
    return ((1 + ood_distance) / distance_threshold - 1).clamp(0, 1)
