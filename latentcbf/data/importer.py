"""Convert the columns of a dataset to episodes, with frames, actions and labels aligned."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from latentcbf.data.action_evidence import ActionSample, select_sample_indices
from latentcbf.data.action_hints import list_column_hints, list_tracking_hints
from latentcbf.data.action_kinds import KindHint
from latentcbf.data.columns import get_observation_key, is_vector_column, select_columns
from latentcbf.data.compatibility import ActionSource, find_permutation
from latentcbf.data.episode import MAX_EPISODE_STEPS, Episode
from latentcbf.data.frames import convert_to_channels_last, read_frames
from latentcbf.data.readers.dataset import Columns, Dataset
from latentcbf.data.spec_inference import RobotConfig, validate_spec_fields
from latentcbf.errors import DataError
from world_model.spec import RobotSpec

NON_STATE_KEY = re.compile(
    r"action|reward|done|success|timestamp|discount|language|embedding|metadata/|^is_|cmd|command"
)


def read_vectors(columns: Columns, key: str) -> np.ndarray:
    """Return the column `key` as float32 (T, D). The form `name:start:stop` selects a range of the D dimensions."""
    name, *bounds = key.split(":")
    if bounds and not (len(bounds) == 2 and all(re.fullmatch(r"\d*", bound) for bound in bounds)):
        raise DataError(f"a key with a range must have the form {name}:start:stop, got {key}")
    array = np.asarray(columns[name][:], np.float32)
    array = array[:, None] if array.ndim == 1 else array
    return array[:, slice(*(int(bound) if bound else None for bound in bounds or [""]))]


def concatenate_vectors(columns: Columns, keys: list[str], row_count: int | None = None) -> np.ndarray:
    """Return the first `row_count` rows of the columns `keys` side by side, as float32 (T, D)."""
    arrays = [read_vectors(columns, key)[:row_count] for key in keys]
    if len({len(array) for array in arrays}) > 1:
        raise DataError(f"{keys} must have the same number of rows, got {[*map(len, arrays)]}")
    return np.hstack(arrays) if arrays else np.zeros((row_count or 0, 0), np.float32)


class Importer:
    """An iterable over the episodes of `dataset`, with the selected `keys` and the resulting `spec`.

    `existing_spec` belongs to the store or filter that will receive the episodes. It sets the storage size, the
    default keys, and the order of named dimensions.
    `spec` has no action kinds or bounds: those are decided when episodes are stored.
    """

    def __init__(self, dataset: Dataset, config: RobotConfig, existing_spec: RobotSpec | None = None) -> None:
        self.dataset = dataset
        self.keys = select_columns(dataset, config, existing_spec)
        columns, cameras = dataset.read_columns(0), self.keys.cameras
        action_size = concatenate_vectors(columns, self.keys.actions).shape[1]
        validate_spec_fields(cameras, action_size, [], [])
        if isinstance(config.bgr, list) and not set(config.bgr) <= set(cameras.values()):
            raise DataError(f"robot.bgr must name keys of robot.cameras {[*cameras.values()]}, got {config.bgr}")
        self._bgr = config.bgr
        action_names, self._action_order = self._order_dimensions(
            columns, self.keys.actions, existing_spec.action_names if existing_spec else None
        )
        proprio_names, self._proprio_order = self._order_dimensions(
            columns, self.keys.proprio, existing_spec.proprio_names if existing_spec else None
        )
        source_keys = {name: [key] for name, key in cameras.items()} | {"proprio": self.keys.proprio}
        first_frames = {name: convert_to_channels_last(columns[key][:1]) for name, key in cameras.items()}
        self.spec = RobotSpec(
            cameras={name: [*frames.shape[1:3]] for name, frames in first_frames.items()},
            proprio_size=sum(read_vectors(columns, key).shape[1] for key in self.keys.proprio),
            action_low=[np.nan] * action_size,
            action_high=[np.nan] * action_size,
            binary_actions=[],
            longest_side=(existing_spec or config).longest_side,
            source_keys={name: [*map(get_observation_key, keys)] for name, keys in source_keys.items()},
            one_channel_cameras=[name for name, frames in first_frames.items() if frames.shape[3] == 1],
            action_names=action_names,
            control_rate=float(dataset.control_rate) if dataset.control_rate else None,
            proprio_names=proprio_names,
        )
        self.action_source = ActionSource(self.keys.actions, action_names, self.spec.control_rate)

    def __iter__(self) -> Iterator[Episode]:
        for index, name in enumerate(self.dataset.episode_names):
            try:
                yield self._read_episode(self.dataset.read_columns(index), name)
            except KeyError as error:
                raise DataError(f"episode {name} must have the key {error}, which is missing") from error
            except (ValueError, RuntimeError, OSError) as error:
                raise DataError(f"episode {name}: {error}") from error

    def count_frames(self, index: int) -> int:
        """Return the number of observations in the episode at `index`, without decoding its frames."""
        return self.dataset.read_columns(index)[next(iter(self.keys.cameras.values()))].shape[0]

    def sample_actions(self) -> ActionSample:
        """Return the actions and states of some episodes. State columns are included even if they are not imported."""
        first_columns, actions, states = self.dataset.read_columns(0), [], []
        action_keys = {key.partition(":")[0] for key in self.keys.actions}
        excluded_keys = {*action_keys, self.keys.failure}
        state_sizes = {
            key: read_vectors(first_columns, key).shape[1]
            for key, column in first_columns.items()
            if is_vector_column(column) and key not in excluded_keys and not NON_STATE_KEY.search(key)
        }
        for columns in map(self.dataset.read_columns, select_sample_indices(len(self.dataset.episode_names))):
            if not action_keys <= columns.keys():
                continue
            if (action := concatenate_vectors(columns, self.keys.actions)).shape[1] == self.spec.action_size:
                actions.append(action[:, self._action_order])
                states.append({key: read_vectors(columns, key) for key in state_sizes if key in columns})
        keys = [  # a simulator's state may differ in size between episodes
            key
            for key, size in state_sizes.items()
            if all(key in x and x[key].shape[1] == size and len(x[key]) > 1 for x in states)
        ]
        state_arrays, names = [], []
        for action, state in zip(actions, states, strict=True):
            length = min([len(action) + 1, *(len(state[key]) for key in keys)])
            state_arrays.append(np.hstack([np.zeros((length, 0)), *(state[key][:length] for key in keys)]))
        for key in keys:
            labels = self._get_dimension_names(first_columns, key) or range(state_sizes[key])
            names += [f"{key}[{label}]" for label in labels]
        return ActionSample(actions, state_arrays, names)

    def list_kind_hints(self, sample: ActionSample) -> list[KindHint | None]:
        """Return the kind of each dimension according to the dataset's metadata, or None where it gives none."""
        columns, hints = self.dataset.read_columns(0), list[KindHint | None]()
        for key in self.keys.actions:
            column_key = key.partition(":")[0]
            size, kinds = read_vectors(columns, column_key).shape[1], self.dataset.action_kinds.get(column_key, ())
            column_hints = list_column_hints(column_key, size, kinds, sample)
            hints += [column_hints[index] for index in _list_dimensions(key, size)]
        tracking_hints = list_tracking_hints(self.spec.action_names or [""] * len(hints), sample)
        return [hints[index] or hint for index, hint in zip(self._action_order, tracking_hints, strict=True)]

    def _order_dimensions(
        self, columns: Columns, keys: list[str], expected_names: list[str] | None
    ) -> tuple[list[str] | None, list[int]]:
        """Return the names of the dimensions of `keys` if all have one, and the indices that give them that order."""
        parts, size = (
            [self._get_dimension_names(columns, key) for key in keys],
            concatenate_vectors(columns, keys).shape[1],
        )
        names = [name for part in parts for name in part or ()] if parts and all(parts) else None
        if names and len(set(names)) < len(names) and len(keys) > 1:
            names = [f"{key} {name}" for key, part in zip(keys, parts, strict=True) for name in part or ()]
        order = find_permutation(names, expected_names)
        return (expected_names, order) if order else (names, [*range(size)])

    def _get_dimension_names(self, columns: Columns, key: str) -> list[str] | None:
        """Return the dataset's name for each dimension of `key`, which may have a range, or None if it has none."""
        column_key = key.partition(":")[0]
        names = self.dataset.dimension_names.get(column_key, [])
        if len(names) != read_vectors(columns, column_key).shape[1]:
            return None
        return [names[index] for index in _list_dimensions(key, len(names))]

    def _read_episode(self, columns: Columns, name: str) -> Episode:
        keys, actions = self.keys, concatenate_vectors(columns, self.keys.actions)
        lengths = {key: columns[key.partition(":")[0]].shape[0] for key in (*keys.cameras.values(), *keys.proprio)}
        length = min(lengths.values())
        has_valid_lengths = len(set(lengths.values())) == 1 or self.dataset.has_partial_final_row
        if not (has_valid_lengths and set(lengths.values()) <= {len(actions), len(actions) + 1}):
            raise DataError(
                f"for {len(actions)} actions, the observation columns must all have {len(actions)} rows "
                f"or all have {len(actions) + 1}, got {lengths}"
            )
        if not 2 <= length <= MAX_EPISODE_STEPS:
            raise DataError(f"the number of observations must be in [2, {MAX_EPISODE_STEPS}], got {length}")
        frames = {camera: self._read_frames(columns[key], key, camera)[:length] for camera, key in keys.cameras.items()}
        proprio = concatenate_vectors(columns, keys.proprio, length)
        if (sizes := (proprio.shape[1], actions.shape[1])) != (
            expected := (self.spec.proprio_size, self.spec.action_size)
        ):
            raise DataError(f"proprio and actions must have the first episode's sizes {expected}, got {sizes}")
        proprio, actions = proprio.take(self._proprio_order, axis=1), actions.take(self._action_order, axis=1)
        is_labelled = keys.failure is not None and keys.failure in columns
        labels = read_vectors(columns, str(keys.failure)) if is_labelled else np.zeros((length, 1))
        if (
            self.dataset.has_partial_final_row and len(labels) == length + 1
        ):  # keep a failure of the dropped observation
            labels = np.vstack([labels[:-2], labels[-2:].max(axis=0)])
        if labels.shape not in ((length, 1), (len(actions), 1)):
            raise DataError(f"{keys.failure} must have one label per observation ({length}), got shape {labels.shape}")
        if not (labels >= 0).all():
            raise DataError(f"{keys.failure} must be 0 (safe) or positive (failed), got {labels.min()}")
        failure = labels.take(range(length), mode="clip") > 0
        return Episode(frames | {"proprio": proprio}, actions[: length - 1], failure, is_labelled, name=name)

    def _read_frames(self, column: Any, key: str, camera: str) -> np.ndarray:
        """Return the frames (T, H, W, C) of `column` as the store holds them, with channels in RGB order."""
        is_bgr = key in self._bgr if isinstance(self._bgr, list) else self._bgr
        frames = read_frames(column, key, camera, self.spec)
        return frames[..., ::-1].copy() if (getattr(column, "is_bgr", False) if is_bgr is None else is_bgr) else frames


def _list_dimensions(key: str, size: int) -> list[int]:
    """Return the dimensions that `key`, which may have a range, selects from a column with `size` of them."""
    return read_vectors({key.partition(":")[0]: np.arange(size)[None]}, key)[0].astype(int).tolist()
