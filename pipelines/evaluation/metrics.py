"""Summarise evaluation episodes as rates and means, with 95% confidence intervals."""

import math
from typing import Any

import numpy as np

from latentcbf.audit import AuditResult
from pipelines.evaluation.results import EpisodeResult

Z95 = 1.959964
OUTCOMES = ("fail", "stall", "success")


def compute_wilson_interval(event_count: int, count: int) -> list[float]:
    """Return the 95% Wilson score interval [low, high] of the rate `event_count` / `count`."""
    center, spread = event_count + Z95**2 / 2, Z95 * math.sqrt(event_count * (count - event_count) / count + Z95**2 / 4)
    return [max(0.0, (center - spread) / (count + Z95**2)), min(1.0, (center + spread) / (count + Z95**2))]


def compute_pooled_mean(episodes: list[np.ndarray]) -> tuple[float, list[float]]:
    """Return the mean over all steps of `episodes`, each (T,), and its 95% interval.

    Steps are correlated, so the standard error is clustered by episode.
    """
    sums, counts = np.array([[episode.sum(), len(episode)] for episode in episodes], float).T
    total = max(counts.sum(), 1)
    mean = sums.sum() / total
    error = Z95 * np.linalg.norm(sums - mean * counts) / total
    return float(mean), [float(max(mean - error, 0)), float(mean + error)]


def summarize_results(results: list[EpisodeResult], unfiltered: list[EpisodeResult]) -> dict[str, Any]:
    """Return one entry of the metrics' `filters`, for `results` and the same episodes `unfiltered`.

    Rates are fractions, overrides and action changes are in the robot's units, and latencies are in milliseconds.
    """
    estimates = {}
    for outcome in OUTCOMES:
        event_count = sum(result.outcome == outcome for result in results)
        estimates[outcome] = event_count / len(results), compute_wilson_interval(event_count, len(results))
    for alarm in ("drift_alarm", "fault"):
        event_count = sum(getattr(result, alarm) for result in results)
        estimates[alarm] = event_count / len(results), compute_wilson_interval(event_count, len(results))
    retained = [
        result.outcome == "success"
        for result, baseline in zip(results, unfiltered, strict=True)
        if baseline.outcome == "success"
    ]
    if retained:
        estimates["successes_kept"] = (
            sum(retained) / len(retained),
            compute_wilson_interval(sum(retained), len(retained)),
        )
    overrides = [np.linalg.norm(result.executed - result.nominal, axis=1) for result in results]
    estimates["override"] = compute_pooled_mean([distance[distance > 0] for distance in overrides])
    estimates["override_all"] = compute_pooled_mean(overrides)
    estimates["intervention_rate"] = compute_pooled_mean([distance > 0 for distance in overrides])
    estimates["action_change"] = compute_pooled_mean(
        [np.linalg.norm(np.diff(result.executed, axis=0), axis=1) for result in results]
    )
    p50, p99 = np.percentile(1e3 * np.concatenate([result.seconds for result in results]), [50, 99]).tolist()
    return {
        "episodes": len(results),
        **{name: mean for name, (mean, _) in estimates.items()},
        "latency_ms_p50": p50,
        "latency_ms_p99": p99,
        "intervals": {name: interval for name, (_, interval) in estimates.items()},
    }


def summarize_audit(episodes: list[AuditResult], lead_time_steps: int) -> dict[str, Any]:
    """Return the detection and false-alarm rates of `episodes`. A metric is None if no episode applies to it.

    A failure is detected if there is an alarm in the `lead_time_steps` steps before it.
    """
    failing = [episode for episode in episodes if episode.first_failure is not None]
    safe = [episode for episode in episodes if episode.labelled and episode.first_failure is None]
    warning_steps = np.array([episode.count_warning_steps(lead_time_steps) for episode in failing], int)
    flags = {"caught": warning_steps > 0, "caught_in_time": warning_steps >= lead_time_steps}
    flags["false_alarm_episodes"] = np.array([episode.alarm.any() for episode in safe])
    estimates = {
        name: (values.mean().item(), compute_wilson_interval(int(values.sum()), len(values)))
        for name, values in flags.items()
        if len(values)
    }
    if safe:
        estimates["false_alarm_steps"] = compute_pooled_mean([episode.alarm for episode in safe])
        estimates["false_alarm_override"] = compute_pooled_mean([episode.override[episode.alarm] for episode in safe])
    return {
        "episodes": len(episodes),
        "failing": len(failing),
        "safe": len(safe),
        "lead": lead_time_steps,
        **dict.fromkeys([*flags, "false_alarm_steps", "false_alarm_override"]),
        **{name: mean for name, (mean, _) in estimates.items()},
        "warning_steps": float(np.median(warning_steps[warning_steps > 0])) if warning_steps.any() else None,
        "intervals": {name: interval for name, (_, interval) in estimates.items()},
        "missed": [episode.name for episode, steps in zip(failing, warning_steps, strict=True) if not steps],
    }
