"""Read rosbag2 (SQLite or MCAP), ROS 1 bags and bare MCAP files. Each recording is one episode."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from latentcbf.data.episode import MAX_EPISODE_STEPS
from latentcbf.data.readers.bag_storage import open_bag
from latentcbf.data.readers.bag_topics import TICK_TOLERANCE, Recording, read_recording
from latentcbf.data.readers.dataset import (
    Columns,
    Dataset,
    create_warning_logger,
    is_downloaded,
    name_episode_paths,
    wrap_read_errors,
)
from latentcbf.data.spec_inference import RobotConfig, convert_to_list
from latentcbf.errors import DataError
from world_model.spec import ActionKind

SUFFIXES = (".mcap", ".db3", ".bag")
REQUIRED_MODULES = ("rosbags", "mcap", "mcap_protobuf")
COMMAND_TOPIC = re.compile(r"(^|[/_])(actions?|cmds?|commands?|joint_trajectory|target|setpoints?)($|[/_])")
STATE_TOPIC = re.compile(r"(.*/)?(joint_states?|proprio|state)")
FLAG_TOPIC = re.compile(r"(.*[/_])?(failures?|failed|success)")
MAX_GAP_SECONDS = 1.0  # a longer interval that is dropped, or in which a camera is silent, is reported


def detect_format(path: Path) -> bool:
    """Return whether `path` is a recording, or a directory with recordings below it."""
    return bool(_list_recordings(path))


@contextmanager
def read_dataset(path: Path, config: RobotConfig) -> Iterator[Dataset]:
    """Open the recordings at `path`, resampled to `config.rate` over the time in which the selected topics exist."""
    if not all(map(find_spec, REQUIRED_MODULES)):
        raise DataError(f'{path} has ROS or MCAP recordings, so the ros extra must be installed: pip install ".[ros]"')
    paths, read_cached_recording = _list_recordings(path), lru_cache(1)(read_recording)
    skipped = {name: f"{x} is not downloaded" for name, x in paths.items() if x.is_file() and not is_downloaded(x)}
    if not (names := [name for name in paths if name not in skipped]):
        yield Dataset("ROS or MCAP", [], lambda index: {}, skipped=skipped)
        return
    first = read_cached_recording(paths[names[0]])
    default_actions, default_proprio, duplicate_cameras = _select_default_topics(first)
    default_cameras = [key for key, x in first.cameras.items() if x.shape[2] == 3 and key not in duplicate_cameras]
    camera_keys = _resolve_keys(config.cameras, default_cameras or [*first.cameras], first)
    action_keys = _resolve_keys(config.action, default_actions, first)
    required_keys = [*camera_keys, *action_keys, *_resolve_keys(config.proprio, default_proprio, first)]
    if not (camera_keys := [key for key in camera_keys if key in first.cameras]):
        options = ", ".join(first.cameras) or next(iter(first.unreadable.values()), "none")
        raise DataError(f"robot.cameras must name image topics of {first.path} ({options}), got {config.cameras}")
    rate = config.rate or _infer_rate(first, camera_keys, action_keys)
    dimension_names = {key: series.names for key, series in first.vectors.items()}
    warn_once = create_warning_logger()

    @lru_cache(1)
    def read_columns(index: int) -> Columns:
        recording = read_cached_recording(paths[names[index]])
        for key in required_keys:
            if key in first.cameras.keys() | first.vectors.keys() and key not in recording.cameras | recording.vectors:
                cause = recording.unreadable.get(key, "it has no messages")
                raise DataError(f"{recording.path} must have the topic {key}, but {cause}")
        ticks, warnings = _compute_ticks(recording, required_keys, camera_keys, rate)
        for message in warnings:
            warn_once(message)
        columns: dict[str, Any] = {key: recording.resample_frames(key, ticks) for key in sorted(recording.cameras)}
        for key, series in sorted(recording.vectors.items()):
            expected_names = dimension_names.get(key, series.names)
            if len(series.names) == 1 and (FLAG_TOPIC.fullmatch(key) or key == config.failure):
                columns[key] = series.resample_flag(ticks)
            elif {*expected_names} == {*series.names}:
                columns[key] = series.resample_values(ticks, expected_names)
            elif key in required_keys:
                raise DataError(f"{key} in {recording.path} must have the names {expected_names}, got {series.names}")
        return columns

    def list_topics(index: int) -> list[str]:
        with wrap_read_errors(paths[names[index]]), open_bag(paths[names[index]]) as bag:
            return [*bag.channels]

    yield Dataset(
        f"ROS or MCAP, resampled to {rate:g} Hz",
        names,
        read_columns,
        (*default_proprio,),
        dimension_names,
        rate,
        action_keys=(*default_actions,),
        action_kinds={key: (kind,) for key in first.vectors if (kind := _get_command_kind(first, key))},
        placeholder_keys=(*duplicate_cameras,),
        list_keys=list_topics,
        listed_names=[*paths],
        skipped=skipped | {f"topic {topic}": cause for topic, cause in first.unreadable.items()},
    )


def _list_recordings(path: Path) -> dict[str, Path]:
    """Return the recordings by episode name. The files of a split rosbag2 directory are one recording."""
    if path.is_file():
        return name_episode_paths(path, [path] if path.suffix in SUFFIXES else [])
    files = [file for file in path.rglob("*") if Path(file.name.removesuffix(".zstd")).suffix in SUFFIXES]
    paths = {file.parent if (file.parent / "metadata.yaml").exists() else file for file in files if file.is_file()}
    return name_episode_paths(path, paths)


def _select_default_topics(recording: Recording) -> tuple[list[str], list[str], list[str]]:
    """Return the command topics, the proprioception, and the cameras that repeat another in compressed form."""
    keys = sorted(recording.vectors)
    topics = [key for key in keys if not recording.vectors[key].is_field]
    commands = [key for key in topics if COMMAND_TOPIC.search(key)]
    if sum("Twist" in recording.vectors[key].type_name for key in commands) > 1:  # the inputs of a multiplexer
        commands = [
            key for key in commands if key.lstrip("/") == "cmd_vel" or "Twist" not in recording.vectors[key].type_name
        ]
    states = [key for key in topics if STATE_TOPIC.fullmatch(key) and key not in commands]
    odometry = [key for key in keys if key.endswith("/twist") and "Odometry" in recording.vectors[key].type_name]
    has_base = any("Twist" in recording.vectors[key].type_name for key in commands)
    if has_base and odometry:  # the angle of a wheel grows without bound, so a base alone has no joint states
        states = [*(states if len(commands) > 1 else []), odometry[0]]
    duplicates = [key for key in recording.cameras if key.rpartition("/")[0] in recording.cameras]
    return commands, states or odometry[:1], duplicates


def _resolve_keys(setting: list[str] | str | None, defaults: list[str], recording: Recording) -> list[str]:
    """Return the column keys of a `robot.*` `setting` without their ranges, or else `defaults`."""
    keys = defaults if setting is None else [key.partition(":")[0] for key in convert_to_list(setting)]
    for key in recording.unreadable.keys() & keys:
        raise DataError(f"the topic {key} must be readable, but {recording.unreadable[key]}")
    return keys


def _get_command_kind(recording: Recording, key: str) -> ActionKind | None:
    """Return the kind of action that the message type of the column `key` implies."""
    type_name = recording.vectors[key].type_name
    if re.search(r"[/.](Twist|TwistStamped|JointJog)$", type_name):
        return "velocity"
    has_positions = any(f"{key}/{field}" in recording.vectors for field in ("position", "positions"))
    if re.search(r"[/.](JointState|JointTrajectory)$", type_name) and has_positions:
        return "target"
    return "velocity" if any(f"{key}/{field}" in recording.vectors for field in ("velocity", "velocities")) else None


def _infer_rate(recording: Recording, camera_keys: list[str], action_keys: list[str]) -> float:
    """Return the rate of the commands in Hz, or that of the slowest camera if it is lower."""

    def measure_rate(times: list[int]) -> float:
        intervals = np.diff(np.unique(times))
        return 1e9 / float(np.median(intervals)) if len(intervals) else 0.0

    rate = min(measure_rate(recording.cameras[key].times) for key in camera_keys)
    # Several publishers on one topic each send their own dimensions, so each is measured separately.
    groups = (
        x for key in action_keys if key in recording.vectors for x in recording.vectors[key].rows_by_names.values()
    )
    rate = min(rate, max((measure_rate(times) for times, _ in groups), default=0) or rate)
    if not rate:
        raise DataError(f"each of {camera_keys} in {recording.path} must have at least 2 frames, got 1")
    return round(rate) if rate >= 3 else float(f"{rate:.2g}")


def _compute_ticks(
    recording: Recording, required_keys: list[str], camera_keys: list[str], rate: float
) -> tuple[np.ndarray, list[str]]:
    """Return the times of the steps in nanoseconds, and warnings. They end when the first camera stops."""
    series: dict[str, Any] = {**recording.vectors, **recording.cameras}
    start, latest_key = max((series[key].start_time, key) for key in required_keys if key in series)
    stop, stopped_key = min((max(series[key].times), key) for key in camera_keys)
    period, warnings = 1e9 / rate, []
    if (tick_count := int((stop + TICK_TOLERANCE - start) // period) + 1) < 2:
        raise DataError(
            f"the topics in {recording.path} must overlap for 2 steps at {rate:g} Hz, got {(stop - start) / 1e9:.3f} s "
            f"from the first {latest_key} to the last {stopped_key}"
        )
    if tick_count > MAX_EPISODE_STEPS:
        raise DataError(
            f"{recording.path} must have at most {MAX_EPISODE_STEPS} steps, got {tick_count} at {rate:g} Hz: "
            "record one bag for each episode, or lower robot.rate"
        )
    for key in camera_keys:
        times = np.sort(series[key].times)
        for seconds, problem in (
            ((start - times[0]) / 1e9, f"before the first {latest_key} are not imported"),
            ((times[-1] - stop) / 1e9, f"after the last {stopped_key} are not imported"),
            (np.diff(times).max(initial=0) / 1e9, "have no message, and repeat the previous frame"),
        ):
            if seconds > max(MAX_GAP_SECONDS, 2 / rate):
                warnings.append(f"{recording.path}: {seconds:.1f} s of {key} {problem}.")
    return start + np.rint(np.arange(tick_count) * period).astype(np.int64), warnings
