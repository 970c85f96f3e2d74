"""The explorer of recorded episodes: those of an audit, or those in a decision log."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from latentcbf.audit import AuditResult
from latentcbf.models.checkpoint import FilterCheckpoint
from pipelines.report.explorer.payload import build_explorer, select_video_indices
from pipelines.report.explorer.timeline import convert_audit_result, convert_decisions, get_recorded_outcome


def build_audit_explorer(
    checkpoint: FilterCheckpoint, results: Sequence[AuditResult], videos: Sequence[bytes], video_megabytes: float
) -> dict[str, Any]:
    """Return the explorer of the `results` of `checkpoint`, each with its entry of `videos`."""
    pairs = zip(results, videos, strict=True)
    episodes = [{checkpoint.config.mode: convert_audit_result(result, video)} for result, video in pairs]
    names = [result.name for result in results]
    return build_explorer(episodes, select_video_indices(episodes, video_megabytes), names, checkpoint.spec)


def build_log_explorer(tables: Sequence[np.ndarray], labels: Mapping[int, int | None]) -> dict[str, Any]:
    """Return the explorer of the `tables` of a decision log, which has no frames."""
    episodes = [
        {"log": convert_decisions(table, get_recorded_outcome(index in labels, labels.get(index)), labels.get(index))}
        for index, table in enumerate(tables)
    ]
    return build_explorer(episodes, set())
