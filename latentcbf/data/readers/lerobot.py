"""Read LeRobot datasets of format v2 and v3 with pyarrow and av. The lerobot package is not required."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from latentcbf.data.readers.dataset import (
    Columns,
    Dataset,
    FrameColumn,
    create_metadata_columns,
    create_warning_logger,
    is_downloaded,
    wrap_read_errors,
)
from latentcbf.data.readers.images import create_image_column, decode_image
from latentcbf.data.readers.lerobot_files import EpisodeFiles, LeRobotFiles
from latentcbf.data.readers.video import VideoIndex, decode_video, match_frames, read_video_index
from latentcbf.data.spec_inference import RobotConfig, convert_to_list
from latentcbf.errors import DataError

if TYPE_CHECKING:
    import pyarrow as pa

INDEX_KEYS = {"timestamp", "frame_index", "episode_index", "index", "task_index"}
BOOKKEEPING_PREFIXES = ("episode_index", "length", "data/", "videos/", "meta/", "dataset_")  # of episode metadata
MAX_LISTED_EPISODES = 10**6
MAX_DEPTH_CODE = 2**12 - 1


def detect_format(path: Path) -> bool:
    """Return whether `path` is a directory with `meta/info.json`."""
    return (path / "meta" / "info.json").exists()


@contextmanager
def read_dataset(path: Path, config: RobotConfig) -> Iterator[Dataset]:
    """Open the complete episodes in the directory `path`. Its features are the columns, and are decoded on access."""
    files = LeRobotFiles(path)
    episodes, skipped = _select_complete_episodes(files, config)
    indices, read_data_file = [*episodes], lru_cache(1)(_read_data_file)
    warn_once = create_warning_logger()
    read_index = lru_cache(len(files.features))(read_video_index)

    def read_columns(position: int) -> Columns:
        episode = episodes[indices[position]]
        with wrap_read_errors(episode.data_path):
            table, row_indices = read_data_file(episode.data_path)
            if files.shares_files or len(row_indices) > 1:  # the name of a v2 file identifies its only episode
                table = table.take(row_indices.get(indices[position], np.zeros(0, int)))
            if "frame_index" in table.column_names and len(table["frame_index"].unique()) == len(table):
                table = table.sort_by("frame_index")
            if len(table) != (length := episode.metadata.get("length", len(table))):
                message = f"{episode.data_path} must have the {length} rows in the metadata, got {len(table)}"
                if files.shares_files or not len(table):
                    raise DataError(message)
                warn_once(f"{message}. The rows of the file are imported.")
            return _convert_table(table, episode, files, read_index)

    names = [_format_name(index) for index in indices]
    yield Dataset(
        f"LeRobot {files.version}",
        names,
        read_columns,
        ("observation.state" if "observation.state" in files.features else "state",),
        {key: _flatten_names(feature.get("names")) for key, feature in files.features.items()},
        files.info.get("fps"),
        skipped=skipped,
        listed_names=sorted([*names, *(name for name in skipped if name.startswith("episode_"))]),
    )


def _format_name(episode_index: int) -> str:
    return f"episode_{episode_index:06d}"


def _select_complete_episodes(
    files: LeRobotFiles, config: RobotConfig
) -> tuple[dict[int, EpisodeFiles], dict[str, str]]:
    """Return the episodes whose files are all present, and the cause for each episode or camera that is omitted."""
    import pyarrow.parquet as pq

    frame_keys = [key for key, feature in files.features.items() if feature.get("dtype") in ("video", "image")]
    episodes, skipped = files.list_episodes(frame_keys), dict[str, str]()
    with_rows = [episode for episode in episodes.values() if is_downloaded(episode.data_path)]
    video_keys, embedded_keys = [], list[str]()
    if with_rows:
        with wrap_read_errors(with_rows[0].data_path):
            embedded_keys = [x.name for x in pq.read_schema(with_rows[0].data_path) if _has_encoded_images(x.type)]
    named_keys = None if config.cameras is None else convert_to_list(config.cameras)
    for key in (key for key in frame_keys if with_rows and key not in embedded_keys):
        if any(is_downloaded(episode.video_paths[key]) for episode in with_rows):
            video_keys.append(key)
        else:
            skipped[f"camera {key}"] = f"it has no videos, such as {with_rows[0].video_paths[key]}"
    for key in named_keys or ([] if video_keys or embedded_keys else frame_keys):
        if cause := skipped.get(f"camera {key}"):
            raise DataError(f"camera {key} must have frames, but {cause}")
    complete_episodes = {}
    for index, episode in episodes.items():
        video_paths = {key: episode.video_paths[key] for key in video_keys}
        required_paths = [
            episode.data_path,
            *(x for key, x in video_paths.items() if key in (named_keys or video_keys)),
        ]
        if absent_path := next((path for path in required_paths if not is_downloaded(path)), None):
            skipped[_format_name(index)] = f"{absent_path} is not downloaded"
        elif episode.metadata.get("length") in (0, 1):
            skipped[_format_name(index)] = "it has fewer than 2 rows"
        else:
            complete_episodes[index] = EpisodeFiles(episode.metadata, episode.data_path, video_paths)
    total = files.info.get("total_episodes")
    if isinstance(total, int) and len(episodes) < total <= MAX_LISTED_EPISODES:
        unlisted_names = (_format_name(index) for index in range(total) if index not in episodes)
        skipped |= dict.fromkeys(
            unlisted_names, f"total_episodes={total} counts it, but meta/episodes does not list it"
        )
    return complete_episodes, skipped


def _convert_table(
    table: "pa.Table", episode: EpisodeFiles, files: LeRobotFiles, read_index: Callable[[Path], VideoIndex]
) -> Columns:
    """Return the columns of the episode whose rows are `table`."""
    columns: dict[str, Any] = {}
    for key in dict.fromkeys([*files.features, *table.column_names]):
        feature = files.features.get(key, {})
        if key in episode.video_paths:
            row_seconds = np.arange(len(table)) / (files.info.get("fps") or 1)
            if "timestamp" in table.column_names and (times := _convert_array(table["timestamp"])) is not None:
                row_seconds = times.ravel().astype(float)
            columns[key] = _create_video_column(key, feature, episode, row_seconds, read_index)
        elif key not in table.column_names or key in INDEX_KEYS:
            continue
        elif _has_encoded_images(table[key].type):
            columns[key] = _create_embedded_column(
                table[key], feature, files.directory, f"{key} in {episode.data_path}"
            )
        elif (array := _convert_array(table[key])) is not None:
            # The declared dtype identifies a depth image, whatever the width of the stored integers.
            columns[key] = array.astype(feature["dtype"]) if feature.get("dtype") in ("uint8", "uint16") else array
    fields = {key: value for key, value in episode.metadata.items() if not key.startswith(BOOKKEEPING_PREFIXES)}
    return columns | create_metadata_columns(fields, len(table))


def _convert_array(cells: "pa.ChunkedArray") -> np.ndarray | None:
    """Return `cells` as an array (T, ...), or None if they are ragged or not numeric. A null number becomes NaN."""
    import pyarrow as pa

    values, shape = cells.combine_chunks(), [len(cells)]
    values = getattr(values, "storage", values)  # of an extension type
    while hasattr(values, "value_lengths"):
        if values.null_count or len(lengths := values.value_lengths().unique()) != 1:
            return None
        values, shape = values.flatten(), [*shape, lengths[0].as_py()]
    if not any(is_type(values.type) for is_type in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)):
        return None
    return (values.cast("float64") if values.null_count else values).to_numpy(zero_copy_only=False).reshape(shape)


def _has_encoded_images(column_type: "pa.DataType") -> bool:
    import pyarrow as pa

    return pa.types.is_struct(column_type) and column_type.get_field_index("bytes") >= 0


def _flatten_names(names: Any) -> list[str]:
    """Return the `names` of a feature's dimensions. They are a list, nested lists, or a dict of lists or of indices."""
    if isinstance(names, dict):
        has_indices = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if has_indices else [*names.values()]
    if isinstance(names, list):
        return [name for entry in names for name in _flatten_names(entry)]
    return [] if names is None else [str(names)]


def _read_data_file(path: Path) -> tuple["pa.Table", dict[int, np.ndarray]]:
    """Return the table at `path`, and the row indices of each episode in it."""
    import pyarrow.parquet as pq

    table = pq.ParquetFile(path).read().combine_chunks()
    if "episode_index" not in table.column_names or (indices := _convert_array(table["episode_index"])) is None:
        return table, {}
    row_order = indices.ravel().argsort(kind="stable")
    episode_indices, starts = np.unique(indices.ravel()[row_order], return_index=True)
    return table, dict(zip(episode_indices.tolist(), np.split(row_order, starts[1:]), strict=False))


def _get_frame_shape(feature: dict) -> tuple[int, ...]:
    """Return the declared (H, W, C) of an image or video feature. The importer takes the size from the frames."""
    shape = [*(feature.get("shape") or [])]
    if len(shape) not in (2, 3):
        return (0, 0, 3)
    height, width, channels = (*shape, 1) if len(shape) == 2 else shape if shape[2] <= 4 else (*shape[1:], shape[0])
    return height, width, 1 if channels == 1 else 3


def _create_embedded_column(cells: "pa.ChunkedArray", feature: dict, directory: Path, location: str) -> FrameColumn:
    """Return the frames of `cells`, each an encoded image or a path in `directory`."""

    def read_frame(row: int) -> np.ndarray:
        cell = cells[row].as_py()
        mode = "F" if _get_frame_shape(feature)[2] == 1 else "RGB"  # "F" keeps the values of 16-bit and float images
        return decode_image(cell["bytes"] or (directory / cell["path"]).read_bytes(), mode)

    return create_image_column(read_frame, len(cells), location)


def _create_video_column(
    key: str, feature: dict, episode: EpisodeFiles, row_seconds: np.ndarray, read_index: Callable[[Path], VideoIndex]
) -> FrameColumn:
    """Return the frames of the camera `key` for the rows at `row_seconds`."""
    path, shape, info = episode.video_paths[key], _get_frame_shape(feature), feature.get("info") or {}
    start_seconds = episode.metadata.get(f"videos/{key}/from_timestamp") or 0
    stop_seconds = episode.metadata.get(f"videos/{key}/to_timestamp") or np.inf
    is_one_channel = shape[2] == 1

    def decode_frames(start: int, stop: int) -> Iterator[np.ndarray]:
        timestamps = match_frames(read_index(path), row_seconds, (start_seconds, stop_seconds), path)
        depths = _compute_depth_table(info) if is_one_channel and "video.depth_min" in info else None
        for pixels in decode_video(path, timestamps[start:stop], is_one_channel):
            if is_one_channel:
                pixels = (pixels.astype(np.float32) if depths is None else depths[pixels])[..., None]
            yield pixels

    return FrameColumn((len(row_seconds), *shape), np.dtype(np.float32 if is_one_channel else np.uint8), decode_frames)


def _compute_depth_table(info: dict) -> np.ndarray:
    """Return the depth of each 12-bit code of a video, in the recording's unit. Code 0 is an invalid pixel."""
    low, high = info["video.depth_min"], info["video.depth_max"]  # metres
    shift, fraction = info["video.shift"], np.arange(MAX_DEPTH_CODE + 1) / MAX_DEPTH_CODE
    if info["video.use_log"]:
        depths = (low + shift) * ((high + shift) / (low + shift)) ** fraction - shift
    else:
        depths = low + (high - low) * fraction
    depths[0] = 0
    return (depths * (1 if info.get("depth_unit") == "m" else 1000)).astype(np.float32)
