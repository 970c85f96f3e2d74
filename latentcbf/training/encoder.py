"""The encoder's objective: the latent must predict its own future, the failure and the actions.

| Loss            | Target                                                       | Information that it preserves   |
|-----------------|--------------------------------------------------------------|---------------------------------|
| prediction      | The latent 1 and k steps later, under the recorded actions   | Velocities, without noise       |
| proprio         | Proprioception at each predicted step                        | The robot's dynamic state       |
| hazard          | discount^(steps to failure), at observed and predicted steps | The causes of failure           |
| inverse         | The action between two latents                               | The controllable state          |
| action          | The recorded action                                          | The policy's inputs             |
| motion          | The difference between two frames of one episode             | All moving objects              |
| spread          | Unit variance and low correlation of its dimensions          | Any: it prevents collapse       |

A background that differs between episodes cancels in the motion target, and predicts none of the others.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentcbf.data.episode import Loader
from latentcbf.training.config import OptimizationConfig
from latentcbf.training.frame_sampler import Windows, stream_windows
from latentcbf.training.loop import Trainer
from latentcbf.training.time_scale import TimeScale
from world_model.actions import ActionNormalizer
from world_model.encoder.base import PATCHES_KEY
from world_model.encoder.model import DECODER_SIZE, ObservationEncoder
from world_model.layers import build_mlp, compute_masked_cross_entropy, compute_masked_mean

LOSS_WEIGHTS = {"prediction": 1, "proprio": 1, "hazard": 2, "inverse": 2, "action": 1, "motion": 2, "spread": 1}
WHITENING_INTERVAL = 25  # updates
WHITENING_FRACTION = 0.8  # of the updates; the remaining ones adapt the weights to a fixed matrix
CHANGE_SCALE_MOMENTUM = 0.02
STATISTICS_WINDOW_COUNT = 512
PROJECTION_WINDOW_COUNT = 2048


def compute_pyramid_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Return the relative squared error of `prediction` from `target` (B, C, S, S), averaged over resolutions.

    Only the coarse resolutions give a gradient towards a small object at another position.
    """
    error, losses = prediction - target, []
    while True:
        losses.append(error.square().mean() / (target.square().mean() + 1e-8))
        if error.shape[-1] < 4:
            return torch.stack(losses).mean()
        error, target = F.avg_pool2d(error, 2), F.avg_pool2d(target, 2)


def compute_spread_loss(latents: Tensor, learned_size: int) -> Tensor:
    """Penalise `latents` (N, Z) for correlation, and their first `learned_size` columns for moments other than 0, 1."""
    mean, size = latents.mean(dim=0), latents.shape[1]
    covariance = (latents - mean).T @ (latents - mean) / len(latents)
    deviation = (covariance.diagonal()[:learned_size] + 1e-8).sqrt()
    correlation = (covariance * (1 - torch.eye(size, device=latents.device))).square().sum() / max(size * (size - 1), 1)
    return 4 * (deviation - 1).square().mean() + 0.4 * mean[:learned_size].square().mean() + correlation


def flatten_observations(windows: Windows) -> dict[str, Tensor]:
    """Return the observations of `windows`, with the axes (B, 5) merged to 5B."""
    return {key: values.flatten(0, 1) for key, values in windows.observations.items()}


def downscale_to_decoder(frames: Iterable[Tensor]) -> Tensor:
    """Return the `frames` (B, C, h, w) of all cameras at the decoder's size, concatenated along the channels."""
    return torch.cat([F.adaptive_avg_pool2d(x, DECODER_SIZE) for x in frames], dim=1)


class EncoderObjective(nn.Module):
    """Holds the encoder, and the prediction heads that are discarded after its `update_count` updates."""

    hazard_discounts: Tensor
    action_variance: Tensor

    def __init__(self, encoder: ObservationEncoder, time_scale: TimeScale, update_count: int) -> None:
        super().__init__()
        self.encoder, self.action_normalizer = encoder, ActionNormalizer(encoder.spec)
        self.horizon, self.last_whitening_update = time_scale.horizon, WHITENING_FRACTION * update_count
        latent_size, action_size, width = encoder.latent_size, encoder.spec.action_size, encoder.config.width
        self.dynamics = build_mlp(latent_size + action_size, width, 2, latent_size)
        self.hazard = build_mlp(latent_size, width // 2 + 1, 1, len(time_scale.hazard_discounts))
        self.inverse, self.action = (build_mlp(n * latent_size, width, 1, action_size) for n in (2, 1))
        self.register_buffer("hazard_discounts", torch.tensor(time_scale.hazard_discounts))
        self.register_buffer("action_variance", torch.tensor(1.0))
        self.encoder.keypoints.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def normalize_actions(self, windows: Windows) -> Tensor:
        """Return the normalised actions (B, H + 1, A) from step t."""
        previous, start = windows.actions[:, :1], self.action_normalizer.estimate_initial_action(windows.proprio[:, :1])
        return self.action_normalizer.normalize_sequence(
            windows.actions[:, 1:], torch.where(previous.isnan(), start, previous)
        )

    @torch.no_grad()
    def fit_input_statistics(self, batches: Iterator[Windows], max_batch_count: int) -> None:
        """Set the scales of the frames, the proprioception and the actions, before training."""
        encoder, samples = self.encoder, take_batches(batches, STATISTICS_WINDOW_COUNT, max_batch_count)
        resized = [encoder.resize_frames({key: x[:, 1] for key, x in s.observations.items()}) for s in samples]
        frames = [torch.cat(parts) for parts in zip(*resized, strict=True)]
        scales = []
        for normalizer, camera_frames in zip(encoder.normalizers, frames, strict=True):
            normalizer.fit_statistics(camera_frames)  # type: ignore[operator]
            scales.append(0.3 * camera_frames.var(dim=0).mean().sqrt().expand(camera_frames.shape[1]))
        encoder.decoder_scale.copy_(torch.cat(scales)[:, None, None])
        self.action_variance.copy_(torch.cat([*map(self.normalize_actions, samples)]).var(dim=(0, 1)).mean() + 1e-4)
        if encoder.spec.proprio_size:
            proprio = torch.cat([sample.proprio for sample in samples])
            deviation, mean = torch.std_mean(proprio, dim=(0, 1))
            encoder.proprio_mean.copy_(mean)
            encoder.proprio_scale.copy_(torch.where(deviation > 1e-5 * mean.abs() + 1e-12, deviation, 1))

    def encode_windows(self, windows: Windows) -> tuple[Tensor, list[Tensor]]:
        """Return the latents (B, 3, Z) at steps t, t + 1 and t + k, and each camera's resized frames (5B, C, h, w)."""
        encoder, observations = self.encoder, flatten_observations(windows)
        frames = encoder.resize_frames(observations)
        inputs = encoder.prepare_inputs(frames, observations.get(PATCHES_KEY))
        maps = [network.trunk(x) for network, x in zip(encoder.keypoints, inputs, strict=True)]  # type: ignore[operator]
        with torch.autocast(maps[0].device.type, enabled=False):  # positions need more precision than bfloat16 has
            keypoints = [n.pool_maps(x.float()) for n, x in zip(encoder.keypoints, maps, strict=True)]  # type: ignore[operator]
            features = encoder.project_keypoints(keypoints, observations["proprio"]).unflatten(0, (-1, 5))
            # The frames of a window are at the steps t − 1, t, t + 1, t + k − 1 and t + k.
            current = torch.cat([features[:, 1:3], features[:, 4:]], dim=1)
            change = current - torch.cat([features[:, :2], features[:, 3:4]], dim=1)
            if self.training:
                change_scale = change.detach().square().mean(dim=(0, 1)).sqrt() + 1e-3
                encoder.change_scale.lerp_(change_scale, CHANGE_SCALE_MOMENTUM)
            return encoder.encode_latent(current, change), frames

    def schedule_whitening(self, batches: Iterator[Windows]) -> Iterator[Windows]:
        """Yield `batches`, and periodically update the whitening matrix, which synchronises with the host."""
        for update_count in count(int(self.encoder.whitening.update_count)):  # a resumed training starts above 0
            if 0 < update_count < self.last_whitening_update and update_count % WHITENING_INTERVAL == 0:
                self.encoder.whitening.update_matrix()
            yield next(batches)

    def compute_losses(self, windows: Windows) -> dict[str, Tensor]:
        """Return each loss on `windows`, and their weighted sum as `loss`."""
        latents, frames = self.encode_windows(windows)
        with torch.autocast(latents.device.type, enabled=False):
            losses = self._compute_latent_losses(latents, windows)
            losses["motion"] = self._compute_motion_loss(latents, frames)
        return {"loss": torch.stack([LOSS_WEIGHTS[name] * loss for name, loss in losses.items()]).sum()} | losses

    def _compute_latent_losses(self, latents: Tensor, windows: Windows) -> dict[str, Tensor]:
        learned_size, actions = self.encoder.config.latent, self.normalize_actions(windows)
        rows = torch.arange(len(latents), device=latents.device)
        z, path = latents[:, 0], []
        for action in actions[:, :-1].unbind(1):
            path.append(z := z + 0.3 * self.dynamics(torch.cat([z, action], dim=1)))
        predicted = torch.stack(path, dim=1)  # (B, H, Z)
        is_recorded = torch.arange(self.horizon, device=latents.device) < windows.remaining_steps[:, None]
        steps = torch.stack([0 * windows.gap, 0 * windows.gap + 1, windows.gap], dim=1)  # those of `latents`

        # The square root keeps the gradient from vanishing for small errors, which matter near a failure.
        errors = torch.stack([predicted[:, 0], predicted[rows, windows.gap - 1]], dim=1) - latents[:, 1:]
        one_step_error, multi_step_error = (errors[..., :learned_size].square().mean(dim=2) + 1e-5).sqrt().mean(dim=0)
        proprio_error = predicted[..., learned_size:] - self.encoder.normalize_proprio(windows.proprio[:, 1:])

        hazards = self.hazard_discounts ** windows.steps_to_failure[..., None]
        hazards = torch.where(windows.steps_to_failure[..., None].isnan(), torch.nan, hazards)
        future_hazards = torch.where(is_recorded[..., None], hazards[:, 1:], torch.nan)
        inverse = self.inverse(torch.cat([latents[:, 0], 3 * (latents[:, 1] - latents[:, 0])], dim=1))
        action_error = (self.action(latents) - actions[rows[:, None], steps]).square().mean(dim=2)
        return {
            "prediction": one_step_error + multi_step_error / 2,
            "proprio": compute_masked_mean(proprio_error.square().sum(dim=2), is_recorded)
            / max(proprio_error.shape[2], 1),
            "hazard": compute_masked_cross_entropy(3 * self.hazard(latents), hazards[rows[:, None], steps])
            + compute_masked_cross_entropy(3 * self.hazard(predicted), future_hazards),
            "inverse": F.mse_loss(inverse, actions[:, 0]) / self.action_variance,
            "action": compute_masked_mean(action_error, steps < windows.remaining_steps[:, None])
            / self.action_variance,
            "spread": compute_spread_loss(latents.flatten(0, 1), learned_size),
        }

    def _compute_motion_loss(self, latents: Tensor, frames: list[Tensor]) -> Tensor:
        predicted = self.encoder.decode_latent(latents[:, 2]) - self.encoder.decode_latent(latents[:, 0])
        target, counts = downscale_to_decoder(x[4::5] - x[1::5] for x in frames), self.encoder.channel_counts
        return torch.stack([*map(compute_pyramid_loss, predicted.split(counts, 1), target.split(counts, 1))]).mean()

    @torch.no_grad()
    def fit_output_statistics(self, batches: Iterator[Windows], max_batch_count: int) -> None:
        """Fit the encoder's projection and its decoder's constant image, after training."""
        latents, offsets = [], []
        for windows in take_batches(batches, PROJECTION_WINDOW_COUNT, max_batch_count):
            window_latents, frames = self.eval().encode_windows(windows)
            latents.append(window_latents[:, 0])
            targets = downscale_to_decoder(x[1::5] for x in frames)
            offsets.append((targets - self.encoder.decode_latent(latents[-1])).mean(dim=0))
        self.encoder.decoder_offset.copy_(torch.stack(offsets).mean(dim=0))
        self.encoder.fit_projection(torch.cat(latents))


def take_batches(batches: Iterator[Windows], window_count: int, max_batch_count: int) -> list[Windows]:
    """Return the next batch, and at most `max_batch_count` further `batches` with about `window_count` windows."""
    first = next(batches)
    return [first, *islice(batches, min(window_count // len(first.gap), max_batch_count))]


def train_encoder(
    encoder: ObservationEncoder,
    episodes: Sequence[Loader],
    time_scale: TimeScale,
    config: OptimizationConfig,
    trainer: Trainer,
    rng: np.random.Generator,
) -> None:
    """Train `encoder` in place on this rank's part of `episodes`, and fit its input and output statistics."""
    objective, batch_size = EncoderObjective(encoder, time_scale, config.steps), trainer.get_local_batch_size(config)
    batches = stream_windows(trainer.select_shard(episodes), batch_size, rng, time_scale.horizon, trainer.device)
    objective.to(trainer.device).fit_input_statistics(batches, config.steps)
    trainer.train_network(
        objective, objective.compute_losses, objective.schedule_whitening(batches), config, reads_images=True
    )
    objective.fit_output_statistics(batches, config.steps)
