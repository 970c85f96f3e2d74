"""Serialise timelines for the page. Steps are compressed, and the page decodes only the episode that it shows."""

import base64
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from latentcbf.data.episode import Episode
from latentcbf.runtime.decision_log import NUMBER_COLUMNS
from pipelines.report.explorer.timeline import Timeline
from pipelines.report.video_encoding import FRAME_RATE, encode_camera_video
from world_model.spec import RobotSpec

DEFAULT_CONTROL_RATE = 15  # Hz


def encode_steps(timeline: Timeline) -> str:
    """Return columns of T + 1 numbers: the reason's index, NUMBER_COLUMNS, and each dimension of both actions.

    A number is the upper three bytes of its float32, and bytes of equal significance are adjacent, to compress well.
    """
    _, reason_indices = np.unique(timeline.reasons, return_inverse=True)
    columns = [reason_indices, *(timeline.numbers.get(key, ()) for key in NUMBER_COLUMNS)]
    columns += [*timeline.proposed.T, *timeline.selected.T]
    table = np.full((len(columns), len(timeline.reasons) + 1), np.nan, "<f4")
    for row, column in zip(table, columns, strict=True):
        row[: len(column)] = column
    byte_planes = table.view(np.uint8).reshape(-1, 4).T[1:]
    return base64.b64encode(zlib.compress(byte_planes.tobytes(), 1)).decode()


def summarize_timeline(timeline: Timeline, has_video: bool) -> dict[str, Any]:
    """Return the fields of `timeline` that the list of episodes reads."""
    return {
        "outcome": timeline.outcome,
        "reasons": np.unique(timeline.reasons).tolist(),
        "overrideCount": int((timeline.reasons != "").sum()),
        "hasVideo": has_video and bool(timeline.video),
    }


def serialize_details(timeline: Timeline, has_video: bool) -> dict[str, Any]:
    """Return the other fields of `timeline`, which the page parses when the episode is selected."""
    return {
        "firstFailure": timeline.first_failure,
        "stepCount": len(timeline.reasons),
        "causes": timeline.causes,
        "isShadow": timeline.is_shadow,
        "steps": encode_steps(timeline),
        "video": base64.b64encode(timeline.video).decode() if has_video else "",
    }


def select_video_indices(episodes: Sequence[dict[str, Timeline]], megabytes: float) -> set[int]:
    """Return the indices of the `episodes` whose videos fit in `megabytes`.

    Failures under a filter have priority, and then failures of the unfiltered policy.
    """

    def compute_priority(index: int) -> tuple[bool, bool]:
        failing_names = {name for name, timeline in episodes[index].items() if timeline.outcome == "fail"}
        return not failing_names - {"none", "stop"}, not failing_names

    indices, remaining_bytes = set(), megabytes * 1e6
    for index in sorted(range(len(episodes)), key=compute_priority):
        if (byte_count := sum(len(timeline.video) for timeline in episodes[index].values())) <= remaining_bytes:
            indices.add(index)
            remaining_bytes -= byte_count
    return indices


def record_videos(episodes: Iterable[Episode], videos: list[bytes], megabytes: float) -> Iterator[Episode]:
    """Yield `episodes`, and append each one's video to `videos`. It is empty if the page can have no space for it."""
    failing_bytes = total_bytes = 0
    for episode in episodes:
        is_failing = episode.first_failure is not None
        has_space = (failing_bytes if is_failing else total_bytes) < megabytes * 1e6
        videos.append(encode_camera_video(episode) if has_space else b"")
        failing_bytes, total_bytes = failing_bytes + is_failing * len(videos[-1]), total_bytes + len(videos[-1])
        yield episode


def build_explorer(
    episodes: Sequence[dict[str, Timeline]],
    video_indices: set[int],
    names: Sequence[str] = (),
    spec: RobotSpec | None = None,
    control_rate: float | None = None,
    initial_filter: str | None = None,
    delay: int = 0,
) -> dict[str, Any]:
    """Return the variable `explorer` of the templates.

    Args:
        episodes: Each episode's timelines, by the filter's name.
        video_indices: The episodes whose videos are included.
        names: Each episode's name in its dataset.
        spec: Supplies the names and bounds of the action dimensions, and the control rate.
        control_rate: The playback rate in Hz, if `spec` has none.
        initial_filter: The filter that is selected when the page opens.
        delay: The steps between a decision and its execution.
    """
    filter_names = [*episodes[0]]
    summaries, details = (
        [
            {name: serialize(x, index in video_indices) for name, x in timelines.items()}
            for index, timelines in enumerate(episodes)
        ]
        for serialize in (summarize_timeline, serialize_details)
    )
    index_data = {
        "filters": filter_names,
        "initialFilter": initial_filter or ("cbf" if "cbf" in filter_names else filter_names[-1]),
        "numberColumns": NUMBER_COLUMNS,
        "actionNames": (spec and spec.action_names) or [],
        "actionRanges": np.subtract(spec.action_high, spec.action_low).tolist() if spec else [],
        "controlRate": (spec and spec.control_rate) or control_rate or DEFAULT_CONTROL_RATE,
        "videoFrameRate": FRAME_RATE,
        "delay": delay,
        "names": [*names],
        "episodes": summaries,
    }
    return {"index": index_data, "details": details}
