"""The interface through which the runtime calls a compiled filter step."""

from collections.abc import Callable
from typing import Literal, Protocol, Self

import numpy as np

from latentcbf.config import FilterConfig, InputLimits, LookaheadConfig
from world_model.spec import RobotSpec

Arrays = dict[str, np.ndarray]
MethodName = Literal["observe", "predict", "decide", "select_chunk"]
STEP_METHOD_NAMES: tuple[MethodName, ...] = ("observe", "predict", "decide")  # those that every filter calls
CompiledMethod = Callable[[Arrays], list[np.ndarray]]


class Backend(Protocol):
    """The methods of a `FilterStep`, on NumPy arrays. A back end has no state, so filters can share one."""

    spec: RobotSpec
    config: FilterConfig
    lookahead: LookaheadConfig
    input_limits: InputLimits | None
    mean_thumbnails: Arrays  # of the training frames, by camera
    state_columns: dict[str, slice]  # of the state array, by the field names of `FilterState`
    persistent_columns: list[int]  # those that may persist across episodes

    def create_default_inputs(self) -> Arrays:
        """Return the inputs of `decide` at the start of an episode, with the calibrated settings."""

    def compile_method(self, name: MethodName) -> CompiledMethod:
        """Return a function from named inputs to outputs. The first call for a `name` can take a second."""

    def resize_batch(self, batch_size: int) -> Self:
        """Return a back end for `batch_size` robots."""
