"""Read RLDS datasets, as in Open X-Embodiment: TFDS shards in which each record is one episode."""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from latentcbf.data.readers.dataset import (
    METADATA_PREFIX,
    Columns,
    Dataset,
    FrameColumn,
    compute_natural_sort_key,
    create_metadata_columns,
    is_downloaded,
    wrap_read_errors,
)
from latentcbf.data.readers.images import create_image_column, decode_image
from latentcbf.data.readers.tfrecord import list_record_offsets, read_example
from latentcbf.data.spec_inference import RobotConfig
from latentcbf.errors import DataError
from world_model.spec import ActionKind

SHARD_NAME = re.compile(r"(?P<prefix>.*?-?(?P<split>[^-]+)\.tfrecord)-(?P<index>\d+)-of-(?P<count>\d+)")
SAMPLE_EPISODE_COUNT = 16
TRANSLATION_KEY = "action/world_vector"
# The parts of an action that is a dictionary, in the order in which the Open X-Embodiment policies output them.
ACTION_PARTS = ("world_vector", "rotation_delta", "gripper_closedness_action", "open_gripper", "rel_actions_world")
ACTION_KINDS: dict[str, tuple[ActionKind, ...]] = {
    "action/open_gripper": ("binary",),
    "action/rel_actions_world": ("velocity",) * 6 + ("binary",),
}


def detect_format(path: Path) -> bool:
    """Return whether `path`, or a version directory in it, has `features.json`; or whether it is a shard in one."""
    return _find_directory(path) is not None


@contextmanager
def read_dataset(path: Path, config: RobotConfig) -> Iterator[Dataset]:
    """Open the shard `path`, or all splits of its newest version. The features of `steps` are the columns."""
    directory = _find_directory(path) or path
    with wrap_read_errors(features_path := directory / "features.json"):
        features = dict(sorted(_flatten_features(json.loads(features_path.read_text("utf-8")))))
    if not any(key.startswith("steps/") for key in features):
        raise DataError(f"{features_path} must describe the sequence `steps` in a featuresDict, got {[*features][:10]}")
    records, skipped = _list_records(directory, path if path.is_file() else None)
    names = [*records]

    @lru_cache(1)
    def read_columns(index: int) -> Columns:
        shard_path, offset = records[names[index]]
        with wrap_read_errors(shard_path):
            return _convert_example(read_example(shard_path, offset), features, f"{names[index]} in {shard_path}")

    placeholder_keys, translations, kinds = set[str](), [], dict(ACTION_KINDS)
    for columns in map(read_columns, range(0, len(names), len(names) // SAMPLE_EPISODE_COUNT + 1)):
        placeholder_keys.update(_list_blank_cameras(columns))
        translations += [*columns.get(TRANSLATION_KEY, [])]
    # Most datasets store an increment under this key, and a few a position, whose mean is far from 0.
    if translations and (np.abs(np.mean(translations, axis=0)) <= np.std(translations, axis=0)).all():
        kinds[TRANSLATION_KEY] = ("velocity",)
    yield Dataset(
        "RLDS",
        names,
        read_columns,
        action_keys=tuple(f"action/{part}" for part in ACTION_PARTS if f"steps/action/{part}" in features),
        action_kinds=kinds,
        placeholder_keys=tuple(sorted(placeholder_keys)),
        skipped=skipped,
    )


def _find_directory(path: Path) -> Path | None:
    """Return the directory with `features.json` that `path` refers to."""
    if path.is_file():
        return path.parent if SHARD_NAME.fullmatch(path.name) and (path.parent / "features.json").exists() else None
    versions = [file.parent for file in path.glob("[0-9]*.*/features.json")]
    newest_version = max(versions, key=lambda version: compute_natural_sort_key(version.name), default=None)
    return path if (path / "features.json").exists() else newest_version


def _flatten_features(node: dict, key: str = "") -> Iterator[tuple[str, dict]]:
    """Yield the record key and the description of each tensor, image and text below `node` of `features.json`."""
    if "featuresDict" in node:
        for name, child in node["featuresDict"].get("features", {}).items():
            yield from _flatten_features(child, f"{key}/{name}" if key else name)
    elif "sequence" in node and key == "steps":  # any other sequence is ragged
        yield from _flatten_features(node["sequence"]["feature"], key)
    elif node.keys() & {"tensor", "image", "text"}:
        yield key, node


def _list_records(directory: Path, only_shard: Path | None) -> tuple[dict[str, tuple[Path, int]], dict[str, str]]:
    """Return the shard and offset of each episode by name, and the cause for each shard that is incomplete."""
    paths = [only_shard] if only_shard else sorted(directory.iterdir())
    matches = [match for path in paths if (match := SHARD_NAME.fullmatch(path.name))]
    if not matches:
        raise DataError(f"{directory} must contain shards named NAME-SPLIT.tfrecord-N-of-M, got none")
    records, skipped = dict[str, tuple[Path, int]](), dict[str, str]()
    for prefix, split, count in dict.fromkeys(match.group("prefix", "split", "count") for match in matches):
        for index in [int(matches[0]["index"])] if only_shard else range(int(count)):
            path, shard_name = directory / f"{prefix}-{index:0{len(count)}d}-of-{count}", f"{split}_{index:05d}"
            if not is_downloaded(path):
                skipped[f"shard {shard_name}"] = f"{path} is not downloaded"
                continue
            offsets, is_truncated = list_record_offsets(path)
            records |= {f"{shard_name}_{position}": (path, offset) for position, offset in enumerate(offsets)}
            if is_truncated:
                skipped[f"the end of shard {shard_name}"] = f"{path} is truncated after {len(offsets)} episodes"
    return records, skipped


def _convert_example(example: dict[str, Any], features: dict[str, dict], location: str) -> Columns:
    """Return the columns of one record. A feature that is ragged or not numeric is omitted."""
    columns, metadata = dict[str, Any](), dict[str, Any]()
    for key, feature in features.items():
        values, name = example.get(key, ()), key.removeprefix("steps/")
        if name == key:
            metadata |= {key: values[0]} if len(values) == 1 else {}
        elif len(values) and (column := _convert_feature(values, feature, f"{name} of {location}")) is not None:
            columns[name] = column
    file_path = metadata.get(f"{METADATA_PREFIX}file_path")
    if isinstance(file_path, bytes) and (match := re.search(rb"/(success|failure)/", file_path)):  # DROID's outcome
        metadata.setdefault(f"{METADATA_PREFIX}success", match[1])
    return columns | create_metadata_columns(metadata, max((x.shape[0] for x in columns.values()), default=0))


def _convert_feature(values: Sequence, feature: dict, location: str) -> Any:
    """Return the column of one feature of `steps` from its flat `values`, or None if it has no fixed numeric shape."""
    description = feature.get("image") or feature.get("tensor") or {"dtype": "string"}
    shape = [int(size) for size in description.get("shape", {}).get("dimensions", [])]
    if "image" in feature:
        if not values[0]:  # an episode without this camera
            return None
        if description.get("dtype") == "float32":  # TFDS stores the four bytes of each float as an RGBA pixel
            return create_image_column(lambda row: decode_image(values[row], "RGBA").view("<f4"), len(values), location)
        mode = "F" if shape[-1:] == [1] else "RGB"
        return create_image_column(lambda row: decode_image(values[row], mode), len(values), location)
    if description["dtype"] not in np.sctypeDict or min(shape, default=1) < 1:
        return None
    dtype, encoding = np.dtype(description["dtype"]), description.get("encoding", "none").lower()
    if dtype.kind not in "biuf":
        return None
    if not isinstance(values[0], bytes):
        return None if len(values) % prod(shape) else np.array(values).astype(dtype).reshape(-1, *shape)

    def read_row(row: int) -> np.ndarray:
        return np.frombuffer(values[row] if encoding == "bytes" else zlib.decompress(values[row]), dtype).reshape(shape)

    if len(shape) >= 2:
        return create_image_column(read_row, len(values), location)
    return np.stack([read_row(row) for row in range(len(values))])


def _list_blank_cameras(columns: Columns) -> list[str]:
    """Return the cameras whose middle frame is all zeros. RLDS pads the cameras that an episode does not have."""
    cameras = {key: column for key, column in columns.items() if isinstance(column, FrameColumn)}
    return [key for key, x in cameras.items() if not x[x.shape[0] // 2 : x.shape[0] // 2 + 1].any()]
