"""Check on held-out episodes that the data and each network are informative. Every error states a remedy."""

import numpy as np
import torch
from torch import Tensor

from latentcbf.errors import TrainingValidationError
from latentcbf.training.feature_dataset import FeatureDataset
from world_model.dynamics.model import Dynamics

MIN_ACCURACY = 0.75  # balanced over the two labels
MIN_RANGE = 0.02  # from the 1st to the 99th percentile
MIN_ACTION_EFFECT = 0.03

COLLECT_FAILURES = "collect more episodes that start safe and then fail (in a simulator, raise play.episodes)"
COLLECT_VARIETY = (
    "collect episodes in which the robot takes different actions in similar states, "
    "such as stopping, reversing and moving at random"
)


@torch.no_grad()
def compute_action_effect(dynamics: Dynamics, data: FeatureDataset, steps: int = 4) -> float:
    """Return the relative increase of the prediction error after `steps`, if the actions are shuffled between rows."""
    z, starts = data.compute_latents(dynamics), (data.remaining >= steps).nonzero()[:, 0]
    starts = starts[torch.randperm(len(starts), device=z.device)][:4000]
    actions = data.actions[starts[:, None] + torch.arange(steps, device=z.device)]
    predictions = (dynamics.imagine(z[starts], x)[:, -1] for x in (actions, actions.roll(1, dims=0)))
    error, shuffled_error = (
        (prediction[:, : dynamics.feature_size] - data.features[starts + steps]).norm(dim=1).mean()
        for prediction in predictions
    )
    return (shuffled_error / error - 1).item()


def check_action_effect(effect: float) -> None:
    """Raise `TrainingValidationError` if the result of `compute_action_effect` is too low."""
    if not effect >= MIN_ACTION_EFFECT:
        raise TrainingValidationError(
            f"the actions have too little variety for their effect to be learned: {COLLECT_VARIETY}"
        )


def check_action_variety(low: np.ndarray, high: np.ndarray) -> None:
    """Raise `TrainingValidationError` if the recorded bounds `low` and `high` (A,) are equal in every dimension."""
    if (high - low <= 1e-4 * np.abs(high)).all():
        raise TrainingValidationError(
            f"the actions have no variety, so their effect cannot be learned: {COLLECT_VARIETY}"
        )


def compute_percentile_range(values: Tensor) -> float:
    """Return the difference between the 99th and the 1st percentile of `values` (N,)."""
    return (values.quantile(0.99) - values.quantile(0.01)).item()


def check_labels(data: FeatureDataset, split_name: str) -> None:
    """Raise `TrainingValidationError` unless a label changes within an episode of `data`."""
    if not data.find_rows_near_label_change(1).any():
        raise TrainingValidationError(f"no {split_name} episode goes from safe to failed: {COLLECT_FAILURES}")


def check_margin(margins: Tensor, failure: Tensor) -> None:
    """Raise `TrainingValidationError` if `margins` (N,) are constant, or their signs do not predict `failure` (N,)."""
    if not (value_range := compute_percentile_range(margins)) >= MIN_RANGE:
        raise TrainingValidationError(
            f"the margin collapsed to a constant (range {value_range:.2g}): raise margin.loss.slope or margin.fit.steps"
        )
    accuracy = ((margins[failure] < 0).float().mean() + (margins[~failure] >= 0).float().mean()).item() / 2
    if accuracy < MIN_ACCURACY:
        raise TrainingValidationError(
            f"the margin's balanced accuracy on held-out labels must be at least {MIN_ACCURACY:.0%}, got "
            f"{accuracy:.0%}: check that a camera shows the failure, then raise vision.fit.steps and margin.fit.steps"
        )


def check_critic(values: Tensor) -> None:
    """Raise `TrainingValidationError` if `values` (N,) are constant."""
    if not (value_range := compute_percentile_range(values)) >= MIN_RANGE:
        raise TrainingValidationError(
            f"the critic collapsed to a constant (range {value_range:.2g}): "
            "lower critic.reachability.discount or raise critic.fit.steps"
        )
