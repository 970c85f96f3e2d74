"""The recurrent state of a filter. It is one array (B, S) in which NaN means unknown, so an episode starts as NaN."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from latentcbf.control.context import COLUMN_COUNT as CONTEXT_COLUMN_COUNT
from latentcbf.control.context import get_gains
from latentcbf.models.context import append_context
from latentcbf.models.safety_model import SafetyModel
from latentcbf.monitors.drift import COLUMN_COUNTS, PERSISTENT_COLUMN_COUNT


class FilterState(NamedTuple):
    """The columns of the state array, in the order that exported graphs have. The caller writes `executed_action`."""

    executed_action: Tensor  # (B, A) after the last decision, in the robot's units
    previous_action: Tensor  # (B, A) the action that led to the present observation, in the robot's units
    normalized_previous_action: Tensor  # (B, A)
    latent: Tensor  # (B, Z)
    frame_history: Tensor  # (B, 1 + H) the age in steps and the features of the last valid frame; empty before format 4
    proprio: Tensor  # (B, 1 + P) standardised
    cameras: Tensor  # (B, 2K) the camera monitor's state
    ood_distance: Tensor  # (B, 1)
    cause: Tensor  # (B, 1) the `Cause` for which the present observation was rejected
    context: Tensor  # (B, 8) the estimate of the dynamics' gains; empty for a filter with no context model
    drift: Tensor  # (B, 8) the drift monitor's state. Programs for 0.3.0 require it to be last

    def get_latent_in_context(self) -> Tensor:
        """Return `latent`, in the context of the estimated gains if the filter estimates them."""
        return append_context(self.latent, get_gains(self.context)) if int(self.context.shape[1]) else self.latent

    def to_array(self) -> Tensor:
        """Concatenate the fields to the state array (B, S)."""
        return torch.cat([columns for columns in self if int(columns.shape[1])], dim=1)


class StateLayout:
    """The columns that each field of `FilterState` occupies, for one filter."""

    def __init__(self, safety_model: SafetyModel) -> None:
        world_model = safety_model.world_model
        spec, history_size = world_model.spec, world_model.encoder.history_size
        self.column_counts = [
            *[spec.action_size] * 3,
            world_model.latent_size,
            history_size and 1 + history_size,
            1 + spec.proprio_size,
            2 * len(spec.cameras),
            1,
            1,
            CONTEXT_COLUMN_COUNT if safety_model.context else 0,
            sum(COLUMN_COUNTS),
        ]
        self.size = sum(self.column_counts)
        fields = zip(FilterState._fields, self.column_counts, accumulate(self.column_counts), strict=True)
        self.columns = {name: slice(end - count, end) for name, count, end in fields}
        indices = range(-self.size, 0)  # from the end, because an exported graph with a delay has more leading columns
        self.persistent_columns = [*indices[self.columns["context"]], *indices[-PERSISTENT_COLUMN_COUNT:]]

    def split_array(self, state: Tensor) -> FilterState:
        """Return views of the state array (B, S)."""
        parts = iter(state.split([count for count in self.column_counts if count], dim=1))
        return FilterState(*(next(parts) if count else state[:, :0] for count in self.column_counts))
