"""Training of the failure margin ℓ(z), from yes/no labels.

    L = λ_zs (E ℓ(z⁻) − E ℓ(z⁺)) + λ_gp E (‖∇ℓ(ẑ)‖ − β)² + λ_sign (E relu(δ + ℓ(z⁻)) + E relu(δ⁺ − ℓ(z⁺)))

z⁺ is safe, z⁻ has failed, and ẑ lies between one of each. With a hazard input h, δ⁺ = δ + δ_h (1 − h)² keeps a
safe state of low hazard away from the boundary, at any distance from a failure.
The NoGP baseline has only the last term.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from latentcbf.models.margin import HAZARD_SCALE, Margin
from latentcbf.training.config import MarginLossConfig, MarginTrainingConfig
from latentcbf.training.feature_dataset import FeatureDataset, RowSampler, apply_in_batches
from latentcbf.training.loop import Trainer
from latentcbf.training.time_scale import TimeScale
from latentcbf.training.validation import check_labels
from world_model.dynamics.model import Dynamics

MIN_CLEARANCE = 0.28  # below it, most thresholds would block the task, and the margin needs its hazard input
METRIC_SAMPLE_COUNT, HAZARD_SAMPLE_COUNT = 8000, 60_000
NO_GRADIENT_PENALTY_LOSS = MarginLossConfig(zero_sum=0, penalty=0, slope=0, sign=1, offset=0.75, hazard_offset=0)


def compute_margin_loss(
    margin: Callable[[Tensor], Tensor], safe: Tensor, failed: Tensor, weights: MarginLossConfig
) -> dict[str, Tensor]:
    """Return L and its terms for the inputs `safe` and `failed` (B, F). If δ_h > 0, h is their last column.

    `margin` maps inputs (N, F) to the margin before its tanh (N, 1).
    """
    safe_margin, failed_margin = margin(torch.cat([safe, failed])).split(len(safe))
    zero_sum = failed_margin.mean() - safe_margin.mean()
    safe_offset = weights.offset + weights.hazard_offset * (1 - safe[:, -1:] / HAZARD_SCALE).square()
    sign = (weights.offset + failed_margin).relu().mean() + (safe_offset - safe_margin).relu().mean()

    interpolated = torch.lerp(safe, failed, torch.rand_like(safe[:, :1])).requires_grad_()
    (gradient,) = torch.autograd.grad(margin(interpolated).sum(), interpolated, create_graph=True)
    penalty = (gradient.norm(dim=-1) - weights.slope).square().mean()

    loss = weights.zero_sum * zero_sum + weights.penalty * penalty + weights.sign * sign
    return {"loss": loss, "zero_sum": zero_sum, "penalty": penalty, "sign": sign}


def compute_predictability_metric(features: Tensor, errors: Tensor) -> Tensor:
    """Return the matrix (F, F) that scales each direction of `features` (N, F) by its squared R² under `errors`.

    The critic reads the margin of imagined states. A margin that relied on a direction that the dynamics cannot
    predict, such as a change of colour on contact, would be accurate on observed states and wrong on imagined ones.
    """
    features, errors = (x.double() - x.double().mean(dim=0) for x in (features, errors))
    covariance = features.T @ features / len(features) + 1e-6 * torch.eye(features.shape[1], device=features.device)
    factor = torch.linalg.cholesky(covariance)
    whitened_errors = errors @ factor.inverse().T
    unexplained, axes = torch.linalg.eigh(whitened_errors.T @ whitened_errors / len(errors))
    return (factor @ axes * (1 - unexplained).clamp(min=0.1).square() @ axes.T @ factor.inverse()).float()


@torch.no_grad()
def imagine_features(dynamics: Dynamics, data: FeatureDataset, z: Tensor, rows: Tensor, steps: Tensor) -> Tensor:
    """Return the features (N, F) that are predicted `steps` (N,) after `rows` (N,), under the recorded actions."""
    actions = data.actions[(rows[:, None] + torch.arange(int(steps.max()), device=z.device)).clamp(max=len(data) - 1)]
    return dynamics.imagine(z[rows], actions)[
        torch.arange(len(rows), device=z.device), steps - 1, : dynamics.feature_size
    ]


def sample_safe_rows(data: FeatureDataset, count: int) -> Tensor:
    """Return `count` random rows that are labelled safe and have a successor."""
    return RowSampler((data.remaining > 0) & data.labelled & ~data.failure)(count)


def fit_margin_metric(dynamics: Dynamics, data: FeatureDataset, z: Tensor, horizon: int) -> Tensor:
    """Return `compute_predictability_metric` for predictions of `horizon` steps."""
    rows = sample_safe_rows(data, METRIC_SAMPLE_COUNT)
    steps = data.remaining[rows].clamp(max=horizon)
    observed = z[rows + steps, : dynamics.feature_size]
    return compute_predictability_metric(observed, imagine_features(dynamics, data, z, rows, steps) - observed)


def compute_clearance(margins: Tensor, data: FeatureDataset) -> float:
    """Return the lowest of `margins` (N,) in a median successful episode, over the median safe one; 1 without any."""
    minima = torch.stack([episode.min() for episode in data.split_by_episode(margins)])[data.success[data.time == 0]]
    return (minima.median() / margins[~data.failure].median().clamp(min=1e-6)).item() if len(minima) else 1.0


def sample_hazard_batches(
    dynamics: Dynamics, data: FeatureDataset, z: Tensor, time_scale: TimeScale, batch_size: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield features and their discount^(steps to failure). Some are imagined, as the critic reads those."""
    hazards = data.failure.float()
    for rows in reversed(data.group_rows_by_time()[1:]):
        hazards[rows - 1] = torch.maximum(hazards[rows - 1], time_scale.hazard_discounts[1] * hazards[rows])
    observed_rows = data.labelled.nonzero()[:, 0]
    starts = sample_safe_rows(data, min(len(observed_rows), HAZARD_SAMPLE_COUNT))
    steps = torch.minimum(torch.randint_like(starts, 1, time_scale.horizon + 1), data.remaining[starts])
    features = torch.cat(
        [z[observed_rows, : dynamics.feature_size], imagine_features(dynamics, data, z, starts, steps)]
    )
    targets = hazards[torch.cat([observed_rows, starts + steps])]
    while True:
        selected = torch.randint(len(targets), (batch_size,), device=z.device)
        yield features[selected], targets[selected]


def sample_labelled_pairs(features: Tensor, data: FeatureDataset, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of safe and of failed `features`. Half of each lies within two steps of a change of label."""
    is_near_label_change = data.find_rows_near_label_change(2)

    def sample_batches(has_label: Tensor) -> Iterator[Tensor]:
        samplers = RowSampler(has_label), RowSampler(has_label & is_near_label_change)
        while True:
            rows = torch.cat([sample_rows(batch_size // 2) for sample_rows in samplers])
            yield features[rows[torch.randperm(len(rows), device=data.device)]]

    return zip(sample_batches(data.labelled & ~data.failure), sample_batches(data.failure), strict=True)


def compute_margin_quality(margins: Sequence[Tensor], failures: Sequence[Tensor]) -> dict:
    """Return the accuracy and smoothness of the margin, given each episode's `margins` and `failures` (T,)."""
    margin, failure = torch.cat([*margins]), torch.cat([*failures])
    return {
        "accuracy": ((margin < 0) == failure).float().mean().item(),
        "false_safe": ((margin >= 0) & failure).float().mean().item(),
        "max_jump": torch.stack([episode.diff(prepend=episode[:1]).abs().max() for episode in margins]).mean().item(),
        "range": margin.quantile(margin.new_tensor([0.01, 0.99])).tolist(),
    }


def train_margin(
    dynamics: Dynamics, data: FeatureDataset, time_scale: TimeScale, config: MarginTrainingConfig, trainer: Trainer
) -> Margin:
    """Return a trained margin. It has a hazard input only if its clearance is too low without one."""
    check_labels(data, "training")
    z, loss_config = (
        data.compute_latents(dynamics),
        config.loss if config.gradient_penalty else NO_GRADIENT_PENALTY_LOSS,
    )
    metric, batch_size = fit_margin_metric(dynamics, data, z, time_scale.horizon), config.fit.batch_size

    def fit_margin(margin: Margin, transform: Tensor, weights: MarginLossConfig, checkpoint_name: str) -> Margin:
        def compute_losses(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
            return compute_margin_loss(margin.logit, *batch, weights)

        batches = sample_labelled_pairs(apply_in_batches(margin.compute_inputs, z) @ transform.T, data, batch_size)
        trainer.train_network(margin, compute_losses, batches, config.fit, checkpoint_name)
        margin.prepend_transform(transform)
        return margin

    margin = Margin(dynamics.feature_size, config.width)
    fit_margin(margin, metric, replace(loss_config, hazard_offset=0), "margin")
    clearance = compute_clearance(apply_in_batches(margin, z), data)
    trainer.log_scalars({"clearance": clearance})
    if clearance >= MIN_CLEARANCE or not config.gradient_penalty:
        return margin

    margin = Margin(dynamics.feature_size, config.width, hazard_width=config.width // 2 + 1)
    hazard = margin.get_submodule("hazard")

    def compute_hazard_losses(batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {"loss": F.binary_cross_entropy_with_logits(hazard(batch[0])[:, 0], batch[1])}

    hazard_batches = sample_hazard_batches(dynamics, data, z, time_scale, 2 * batch_size)
    trainer.train_network(hazard, compute_hazard_losses, hazard_batches, config.fit.scale_steps(0.7), "hazard")
    return fit_margin(margin, torch.block_diag(metric, metric.new_ones(1, 1)), loss_config, "hazard_margin")
