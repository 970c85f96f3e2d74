"""Check that new episodes describe the same robot as the stored ones: by shape, names, order and rate."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from latentcbf.data.declaration import ActionDeclaration
from latentcbf.errors import DataError
from world_model.spec import RobotSpec

# Each format has its own key for the same vector.
STANDARD_KEY = re.compile(r"(observation\.)?(state|proprio|qpos)|actions?")
RATE_TOLERANCE = 0.01  # relative; 29.97 Hz is 30 Hz


@dataclass(frozen=True)
class ActionSource:
    """The keys, dimension names and rate of the actions according to a dataset, before any declaration."""

    keys: list[str] | None = None
    names: list[str] | None = None
    rate: float | None = None  # Hz

    def serialize(self) -> dict:
        """Return the known fields by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def merge(self, new: Self, spec: RobotSpec, run_directory: Path) -> Self:
        """Return this source with its unknown fields from `new`, which must match it or the stored `spec`."""
        known_rates = [rate for rate in (spec.control_rate, self.rate) if rate]
        known_names = [names for names in (spec.action_names, self.names) if names]
        if new.rate and known_rates and not any(_is_same_rate(rate, new.rate) for rate in known_rates):
            raise _create_mismatch_error(run_directory, "robot.rate", known_rates[0], new.rate)
        if new.names and self.names and new.names not in known_names:
            raise _create_mismatch_error(run_directory, "robot.names", known_names[0], new.names)
        if not (new.names and self.names) and not _have_same_keys(self.keys, new.keys):
            raise _create_mismatch_error(run_directory, "robot.action", self.keys, new.keys)
        return replace(new, **self.serialize())


def merge_specs(old: RobotSpec, new: RobotSpec, declaration: ActionDeclaration, run_directory: Path) -> RobotSpec:
    """Return `new` with the union of both action bounds, and the camera order and source keys of `old`.

    Their shapes and proprioception must be equal, and so must their action names and control rates unless
    `declaration` corrects them.
    """
    if (old.shapes, old.action_size, old.stored.cameras) != (new.shapes, new.action_size, new.stored.cameras):
        expected, actual = (f"{spec.shapes} and {spec.action_size} action dimensions" for spec in (old, new))
        raise DataError(f"episodes added to {run_directory} must have {expected}, got {actual}: give another run_dir")
    old_keys, new_keys = old.source_keys.get("proprio"), new.source_keys.get("proprio")
    if old.proprio_names and new.proprio_names:
        if old.proprio_names != new.proprio_names:
            raise _create_mismatch_error(run_directory, "proprio dimensions", old.proprio_names, new.proprio_names)
    elif not _have_same_keys(old_keys, new_keys):
        raise _create_mismatch_error(run_directory, "robot.proprio", old_keys, new_keys)
    if old.action_names and new.action_names and old.action_names != new.action_names and not declaration.names:
        raise _create_mismatch_error(run_directory, "robot.names", old.action_names, new.action_names)
    if not (declaration.rate or _is_same_rate(old.control_rate, new.control_rate)):
        raise _create_mismatch_error(run_directory, "robot.rate", old.control_rate, new.control_rate)
    return replace(
        new,
        cameras=old.cameras,
        one_channel_cameras=old.one_channel_cameras,
        source_keys=old.source_keys,
        proprio_names=old.proprio_names or new.proprio_names,
        action_names=new.action_names or old.action_names,
        control_rate=declaration.rate or old.control_rate or new.control_rate,
        action_low=np.fmin(old.action_low, new.action_low).tolist(),
        action_high=np.fmax(old.action_high, new.action_high).tolist(),
    )


def find_permutation(names: list[str] | None, expected_names: list[str] | None) -> list[int] | None:
    """Return the indices that put `names` in the order of `expected_names`, or None if they are other names."""
    if names and expected_names and len(set(names)) == len(names) and sorted(names) == sorted(expected_names):
        return [names.index(name) for name in expected_names]
    return None


def _is_same_rate(rate: float | None, other_rate: float | None) -> bool:
    """Return whether both rates agree, or one is unknown."""
    return not (rate and other_rate) or math.isclose(rate, other_rate, rel_tol=RATE_TOLERANCE)


def _have_same_keys(keys: list[str] | None, other_keys: list[str] | None) -> bool:
    """Return whether both lists name the same columns in the same order, or one is unknown."""
    if not (keys and other_keys):
        return True
    return [*map(_normalize_key, keys)] == [*map(_normalize_key, other_keys)]


def _normalize_key(key: str) -> str:
    name, separator, bounds = key.partition(":")
    return separator + bounds if STANDARD_KEY.fullmatch(name) else key


def _create_mismatch_error(run_directory: Path, subject: str, expected: object, actual: object) -> DataError:
    remedy = ""
    if subject in ("robot.names", "robot.rate"):
        remedy = f", or if the stored value is wrong, first import with only run_dir and {subject}"
    return DataError(
        f"episodes added to {run_directory} must have {subject}={expected}, got {actual}: give another run_dir{remedy}"
    )
