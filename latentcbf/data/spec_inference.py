"""The `robot.*` settings, and the defaults for the cameras that they leave unset."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from latentcbf.data.declaration import validate_dimensions
from latentcbf.errors import DataError
from world_model.schema import omit_if_unset

DEFAULT_LONGEST_SIDE = 128
RESERVED_NAMES = {"proprio", "state", "action", "actions", "fault", "until_failure"}
MIN_IMAGE_SIDE = 16  # a smaller 2-D array is a camera only if robot.cameras names it
# Keys of arrays that have the shape of a one-channel image, but usually hold a simulator's privileged state.
PRIVILEGED_KEY = re.compile(r"(^|[/._])(states?|proprio|actions?|masks?|seg|segmentation)($|[/._\d])", re.IGNORECASE)


@dataclass(frozen=True)
class RobotConfig:
    """The `robot.*` settings, which describe a dataset or a simulator. A field that is None is inferred."""

    cameras: list[str] | str | None = None
    proprio: list[str] | str | None = None  # `key:0:2` takes the first two columns of a key
    action: list[str] | str | None = None  # several keys are concatenated
    failure: str | None = None
    absolute: list[int] | bool | None = None  # action dimensions that are targets; True is all but the binary ones
    binary: list[int] | None = None
    low: list[float] | None = None  # action bounds; the default is the recorded range without outliers
    high: list[float] | None = None
    longest_side: int = DEFAULT_LONGEST_SIDE  # of a stored frame, in pixels
    names: Annotated[list[str] | None, omit_if_unset()] = None  # of the action dimensions
    rate: Annotated[float | None, omit_if_unset()] = None  # control steps per second
    # Steps between a command and its execution. Simulated episodes do not depend on it, so it is in no cache key.
    delay: Annotated[int | None, Field(exclude=True)] = None
    # The cameras of a dataset whose channels are reversed; True is all. It affects only the imported frames.
    bgr: Annotated[list[str] | bool | None, Field(exclude=True)] = None

    def __post_init__(self) -> None:
        if self.longest_side < 16:
            raise ValueError(f"robot.longest_side must be >= 16, got {self.longest_side}")

    def resolve_absolute_dimensions(self, action_size: int, binary: list[int], default: list[int]) -> list[int]:
        """Return `absolute` as a list of dimensions, or `default` without the `binary` ones if it is None."""
        if isinstance(self.absolute, list):
            return self.absolute
        dimensions = default if self.absolute is None else range(action_size * self.absolute)
        return [dimension for dimension in dimensions if dimension not in binary]


def convert_to_list(keys: list[str] | str) -> list[str]:
    """Return a setting that is one key or a list of `keys` as a list."""
    return [keys] if isinstance(keys, str) else keys


def get_one_channel_size(shape: Sequence[int], channels_first: bool = False) -> list[int] | None:
    """Return [H, W] for the `shape` (H, W) or (H, W, 1), or (1, H, W) if `channels_first` allows it; else None."""
    if len(shape) == 2 or (len(shape) == 3 and shape[2] == 1):
        return [*shape[:2]]
    return [*shape[1:]] if channels_first and len(shape) == 3 and shape[0] == 1 else None


def is_one_channel_image(shape: Sequence[int], dtype: Any, channels_first: bool = False) -> bool:
    """Return whether one frame's `shape` and `dtype` identify a one-channel image without the user naming it."""
    size = get_one_channel_size(shape, channels_first)
    has_image_dtype = dtype.kind == "f" or (dtype.kind == "u" and dtype.itemsize <= 2)
    return size is not None and has_image_dtype and (len(shape) == 3 or min(size) >= MIN_IMAGE_SIDE)


def select_default_cameras(rgb_keys: list[str], one_channel_keys: Iterable[str]) -> list[str]:
    """Return the cameras to use when `robot.cameras` is not set: one-channel images only if there is no RGB image."""
    return rgb_keys or [key for key in one_channel_keys if not PRIVILEGED_KEY.search(key)]


def validate_spec_fields(cameras: Collection[str], action_size: int, binary: list[int], absolute: list[int]) -> None:
    """Raise `DataError` for a reserved camera name, or `binary` and `absolute` that overlap or are out of range."""
    if reserved_names := RESERVED_NAMES.intersection(cameras):
        raise DataError(f"a camera name must not be one of {sorted(RESERVED_NAMES)}, got {reserved_names.pop()!r}")
    validate_dimensions(action_size, binary, absolute)
