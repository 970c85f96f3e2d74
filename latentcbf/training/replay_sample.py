"""The sample of encoded episodes that a filter stores, so that `adapt` does not forget what it was trained on."""

from dataclasses import replace
from pathlib import Path

import torch

from latentcbf.models.checkpoint import resolve_filter_directory
from latentcbf.models.safety_model import SafetyModel
from latentcbf.training.context import estimate_gains
from latentcbf.training.feature_dataset import FeatureDataset

REPLAY_DIRECTORY_NAME = "replay"
REPLAY_ROW_COUNTS = {"train": 8000, "held_out": 2000}  # by split; one more episode may exceed each


def save_replay_sample(data: FeatureDataset, filter_directory: Path, split: str) -> None:
    """Write random episodes of `data`, which is the `split` of the filter in `filter_directory`."""
    lengths = data.remaining[data.time == 0] + 1
    order, is_selected = torch.randperm(len(lengths)), torch.zeros_like(lengths, dtype=torch.bool)
    is_selected[order] = lengths[order].cumsum(dim=0) - lengths[order] < REPLAY_ROW_COUNTS[split]
    (filter_directory / REPLAY_DIRECTORY_NAME).mkdir(exist_ok=True)
    data.select_episodes(is_selected).save(filter_directory / REPLAY_DIRECTORY_NAME / f"{split}.safetensors")


def load_replay_sample(source: str, split: str) -> FeatureDataset | None:
    """Return the sample of `split` that the filter `source` stores. Filters before format 4 have none."""
    path = resolve_filter_directory(source) / REPLAY_DIRECTORY_NAME / f"{split}.safetensors"
    return FeatureDataset.load(path) if path.exists() else None


def mix_with_replay(data: FeatureDataset, replay: FeatureDataset, safety_model: SafetyModel) -> FeatureDataset:
    """Return the new episodes `data`, and then `replay`.

    A change of the action gain would give one state and action two outcomes. The new actions are therefore scaled to
    those with the same effect on the initial robot, and the context accounts for the gain at run time.
    """
    if context := safety_model.context:
        drift_gain, action_gain = estimate_gains(context, safety_model.world_model.dynamics, data).tolist()
        data = replace(data, actions=context.scale_action(data.actions, action_gain / max(drift_gain, 1) - 1))
    return FeatureDataset.concatenate([data, replay])
