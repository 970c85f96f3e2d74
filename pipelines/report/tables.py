"""Format metrics as tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pipelines.console import format_columns
from pipelines.evaluation.metrics import OUTCOMES


def build_audit_rows(audit: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the label and the formatted value of each metric in `audit`."""

    def format_rate(key: str) -> str:
        return "–" if audit[key] is None else "{:.1%} ({:.1%}-{:.1%})".format(audit[key], *audit["intervals"][key])

    unlabelled = audit["episodes"] - audit["failing"] - audit["safe"]
    return [
        ("Episodes", f"{audit['failing']} failing, {audit['safe']} safe, {unlabelled} unlabelled"),
        ("Failures detected", format_rate("caught")),
        (f"Detected {audit['lead']} or more steps ahead", format_rate("caught_in_time")),
        ("Median warning time", f"{audit['warning_steps']:g} steps" if audit["warning_steps"] else "–"),
        ("Safe episodes with a false alarm", format_rate("false_alarm_episodes")),
        ("Safe steps with a false alarm", format_rate("false_alarm_steps")),
        ("Mean override in those steps", "–" if not audit["safe"] else f"{audit['false_alarm_override']:.3g}"),
    ]


def build_log_rows(tables: Sequence[np.ndarray]) -> list[tuple[str, str]]:
    """Return labels and formatted counts for the `tables` of a decision log."""
    statuses = np.concatenate([table["status"] for table in tables])
    counts = zip(*np.unique(statuses, return_counts=True), strict=True)
    return [
        ("Episodes", str(len(tables))),
        ("Episodes with an override", str(sum((table["status"] != "nominal").any() for table in tables))),
        *((f"Steps with status {status}", f"{count} ({count / len(statuses):.1%})") for status, count in counts),
    ]


def format_metrics_table(metrics: dict[str, Any]) -> str:
    """Format the content of `evaluation/metrics.json` for the terminal."""
    if "audit" in metrics:
        return format_columns(build_audit_rows(metrics["audit"]))
    rows = [["filter", "fail", "stall", "success", "override", "overridden", "action change", "p99 ms"]]
    for name, row in metrics["filters"].items():
        rates = ["{:.1%} ({:.1%}-{:.1%})".format(row[key], *row["intervals"][key]) for key in OUTCOMES]
        smoothness = [f"{row['override']:.2f}", f"{row['intervention_rate']:.0%}", f"{row['action_change']:.3f}"]
        rows.append([name, *rates, *smoothness, f"{row['latency_ms_p99']:.1f}"])
    episode_count, margin = metrics["filters"]["none"]["episodes"], metrics["margin"]
    note = f"Margin: {margin['accuracy']:.1%} accurate, max jump {margin['max_jump']:.3f}."
    return f"{format_columns(rows)}\n{episode_count} episodes each, with 95% intervals. {note}"
