"""The task's time scale T, in control steps, and the horizons and rates that follow from it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import Self

from latentcbf.data.episode import Episode

MIN_HORIZON, MAX_HORIZON = 4, 16  # steps; the upper limits here bound the computation, and not the task
MAX_LEAD_TIME = 6


@dataclass(frozen=True)
class TimeScale:
    """Derives every horizon and rate of the method from one measured duration."""

    steps: float  # T: the median number of steps until an episode of the policy fails or ends

    @classmethod
    def from_episodes(cls, episodes: Iterable[Episode]) -> Self:
        """Measure T on `episodes` of the nominal policy."""
        return cls(max(float(median(episode.first_failure or len(episode) for episode in episodes)), 2.0))

    @property
    def horizon(self) -> int:
        """The length of an imagined rollout in training."""
        return min(max(round(self.steps / 3), MIN_HORIZON), MAX_HORIZON)

    @property
    def lead_time_steps(self) -> int:
        """The initial estimate of the steps for which the filter checks an action. Calibration tries multiples."""
        return min(max(round(self.steps / 12), 1), MAX_LEAD_TIME)

    @property
    def hazard_discounts(self) -> list[float]:
        """Discounts of the time to failure, whose ranges run from the present step to almost a whole episode."""
        return [0.0] + [math.exp(-1 / self.steps**exponent) for exponent in (0.25, 0.55, 0.9)]

    @property
    def discount(self) -> float:
        """γ of the avoid value. Much nearer to 1, any low constant is almost a fixed point of the backup."""
        return 1 - 1 / (2 * self.steps)

    @property
    def episode_discount(self) -> float:
        """γ of the nominal value, which must see a failure from the start of an episode."""
        return 1 - 1 / (8 * self.steps)

    @property
    def decay(self) -> float:
        """α of the barrier condition: the value may approach ε with a time constant of T / 8."""
        return math.exp(-8 / self.steps)
