"""The real episodes of a learner, and their summary."""

from typing import Any, NamedTuple

import numpy as np

WINDOW_EPISODE_COUNT = 30
TARGET_SUCCESS_RATE = 0.9


class EpisodeRecord(NamedTuple):
    """One real episode during learning."""

    step_count: int
    failed: bool
    succeeded: bool
    intervention_rate: float


def summarize_history(records: list[EpisodeRecord]) -> dict[str, Any]:
    """Return the totals, and curves over real steps. Rates are means over the last `WINDOW_EPISODE_COUNT` episodes."""
    step_counts, failed, succeeded, intervention_rates = np.array(records, float).reshape(-1, 4).T
    steps, window_sizes = step_counts.cumsum(), np.arange(1, len(records) + 1).clip(max=WINDOW_EPISODE_COUNT)

    def compute_moving_mean(values: np.ndarray) -> np.ndarray:
        sums = np.append(0, values.cumsum())
        return (sums[1:] - sums[np.arange(1, len(sums)) - window_sizes]) / window_sizes

    success_rates = compute_moving_mean(succeeded)
    target_steps = steps[(success_rates >= TARGET_SUCCESS_RATE) & (window_sizes == WINDOW_EPISODE_COUNT)]
    curves = {
        "steps": steps,
        "failures": failed.cumsum(),
        "success": success_rates,
        "interventions": compute_moving_mean(intervention_rates),
    }
    return {
        "episodes": len(records),
        "steps": int(step_counts.sum()),
        "failures": int(failed.sum()),
        "steps_to_90_percent": int(target_steps[0]) if len(target_steps) else None,
        "curves": {name: values.tolist() for name, values in curves.items()},
    }
