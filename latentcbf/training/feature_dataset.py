"""Encoded episodes: flat arrays over all steps, with no images, which fit in memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from latentcbf.data.episode import Episode
from latentcbf.data.files import load_tensors, save_tensors
from world_model.actions import ActionNormalizer
from world_model.dynamics.model import Dynamics
from world_model.encoder.base import Encoder

MAX_BATCH_ROWS = 2**15


def apply_in_batches(function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
    """Return `function(*columns)` for a row-wise `function`, with a bounded size of intermediate tensors."""
    batches = zip(*(column.split(MAX_BATCH_ROWS) for column in columns), strict=True)
    return torch.cat([function(*batch) for batch in batches])


def create_label_columns(episode: Episode) -> dict[str, Tensor]:
    """Return the label fields of a `FeatureDataset`. If success was not recorded, a safe episode counts as one."""
    success = episode.labelled and episode.success is not False and not episode.failure.any()
    flags = {"labelled": episode.labelled, "success": success}
    columns = {key: torch.full((len(episode),), flag) for key, flag in flags.items()}
    return columns | {"failure": torch.as_tensor(episode.failure)}


class RowSampler:
    """Draws row indices uniformly where `mask` holds, or where `default_mask` holds if `mask` is empty."""

    def __init__(self, mask: Tensor, default_mask: Tensor | None = None) -> None:
        self.rows = (mask if default_mask is None or mask.any() else default_mask).nonzero()[:, 0]

    def __call__(self, count: int) -> Tensor:
        return self.rows[torch.randint(len(self.rows), (count,), device=self.rows.device)]


@dataclass(frozen=True)
class FeatureDataset:
    """Concatenated episodes. Every field has one row for each of N observations; the field names are stored keys."""

    features: Tensor  # (N, F)
    actions: Tensor  # (N, A), normalised: the action after the observation, or zero at an episode's end
    failure: Tensor  # (N,) bool
    labelled: Tensor  # (N,) bool: whether `failure` is known
    success: Tensor  # (N,) bool: whether the episode completes its task with no failure
    time: Tensor  # (N,) steps since the start of the episode
    remaining: Tensor  # (N,) steps until its end
    nominal: Tensor  # (N,) bool: whether the nominal policy acted, unperturbed and unfiltered

    @classmethod
    @torch.no_grad()
    def encode_episode(cls, encoder: Encoder, episode: Episode, nominal: bool) -> Self:
        """Return the dataset of one `episode`, on the CPU. The frames are encoded on the device of `encoder`."""
        length, chunks, normalizer = len(episode), episode.split_observations(), ActionNormalizer(encoder.spec)
        device = next(encoder.parameters()).device
        initial_action = normalizer.estimate_initial_action(chunks[0]["proprio"][0])
        actions = normalizer.normalize_sequence(torch.as_tensor(episode.actions), initial_action)
        return cls(
            features=encoder.encode_episode({key: x.to(device) for key, x in chunk.items()} for chunk in chunks).cpu(),
            actions=torch.cat([actions, torch.zeros_like(actions[:1])]),
            **create_label_columns(episode),
            time=torch.arange(length),
            remaining=torch.arange(length).flip(0),
            nominal=torch.full((length,), nominal),
        )

    @classmethod
    def concatenate(cls, datasets: Iterable[Self]) -> Self:
        """Return the episodes of all `datasets`, in order."""
        columns = zip(*(vars(dataset).values() for dataset in datasets), strict=True)
        return cls(*map(torch.cat, columns))

    def __len__(self) -> int:
        return len(self.time)

    @property
    def device(self) -> torch.device:
        """The device of every field."""
        return self.time.device

    def to(self, device: torch.device) -> Self:
        """Return this dataset on `device`."""
        return type(self)(*(column.to(device) for column in vars(self).values()))

    def list_rows(self) -> Tensor:
        """Return the indices (N,) of all rows."""
        return torch.arange(len(self), device=self.device)

    def get_windows(self, rows: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return windows of features, actions, labels and episode starts from `rows`. They may span episodes."""
        steps = (rows[:, None] + torch.arange(length, device=self.device)) % len(self)
        labels = torch.where(self.labelled[steps], self.failure[steps].float(), torch.nan)
        return self.features[steps], self.actions[steps], labels, self.time[steps] == 0

    def select_rows(self, rows: Tensor) -> Self:
        """Return the `rows`, given as indices or as a mask. They must form whole episodes."""
        return type(self)(*(column[rows] for column in vars(self).values()))

    def select_episodes(self, is_selected: Tensor) -> Self:
        """Return the episodes at which `is_selected` (episodes,) holds."""
        return self.select_rows(is_selected[(self.time == 0).cumsum(dim=0) - 1])

    def replace_labels(self, episodes: Iterable[Episode]) -> Self:
        """Return this dataset with the labels of `episodes`, which are the episodes that it encodes."""
        labels = [*map(create_label_columns, episodes)]
        return replace(self, **{key: torch.cat([columns[key] for columns in labels]) for key in labels[0]})

    def split_by_episode(self, values: Tensor) -> tuple[Tensor, ...]:
        """Split `values` (N, ...) into one tensor for each episode."""
        return values.split((self.remaining[self.time == 0] + 1).tolist())

    def group_rows_by_time(self) -> tuple[Tensor, ...]:
        """Return the rows at each time step, so that a recurrence can run over all episodes in parallel."""
        return self.time.argsort(stable=True).split(self.time.bincount().tolist())

    @torch.no_grad()
    def compute_posteriors(self, dynamics: Dynamics) -> tuple[Tensor, Tensor]:
        """Return the posterior latents (N, Z) as a filter computes them, and the prediction errors (N,)."""
        z, errors = dynamics.create_initial_latent(self.features), self.features.new_full((len(self),), torch.nan)
        for rows in self.group_rows_by_time()[1:]:
            update = dynamics.observe(z[rows - 1], self.actions[rows - 1], self.features[rows])
            z[rows], errors[rows] = update.posterior, update.error
        return z, errors

    def compute_latents(self, dynamics: Dynamics) -> Tensor:
        """Return the posterior latents (N, Z)."""
        return self.compute_posteriors(dynamics)[0]

    def find_failing_episode_rows(self) -> Tensor:
        """Return whether each row is in an episode that fails at any step."""
        return self.count_failures(self.time, self.remaining) > 0

    def count_failures(self, steps_before: Tensor, steps_after: Tensor | int) -> Tensor:
        """Return the number of failed rows (N,) from `steps_before` each row to `steps_after` it, inclusive."""
        counts, rows = F.pad(self.failure.cumsum(dim=0), (1, 0)), self.list_rows()
        return counts[rows + steps_after + 1] - counts[rows - steps_before]

    def find_rows_near_label_change(self, steps: int) -> Tensor:
        """Return whether each row is within `steps` of a change of label in its episode."""
        change_counts, rows = F.pad(self.failure.diff(), (1, 0)).cumsum(dim=0), self.list_rows()
        last_rows, first_rows = rows + self.remaining.clamp(max=steps), rows - self.time.clamp(max=steps)
        return change_counts[last_rows] != change_counts[first_rows]

    def find_rows_before_failure(self, steps: int) -> Tensor:
        """Return whether each row is safe, and is followed by a failure of its episode within `steps`."""
        failure_counts, last_rows = (
            self.failure.cumsum(dim=0),
            self.list_rows() + self.remaining.clamp(max=steps),
        )
        return ~self.failure & (failure_counts[last_rows] > failure_counts)

    def save(self, path: Path) -> None:
        """Write the fields to the safetensors file `path`."""
        save_tensors(vars(self), path)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a dataset. Format 1 has no `labelled` and `success`: each of its safe episodes is a success."""
        columns = load_tensors(path)
        if "labelled" in columns:
            return cls(**columns)
        data = cls(**columns, labelled=columns["time"] >= 0, success=columns["time"] >= 0)
        return replace(data, success=~data.find_failing_episode_rows())
