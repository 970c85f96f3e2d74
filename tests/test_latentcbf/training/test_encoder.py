from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F

from latentcbf.data.episode import Episode
from latentcbf.training.encoder import EncoderObjective, compute_pyramid_loss
from latentcbf.training.frame_sampler import stream_windows
from latentcbf.training.time_scale import TimeScale
from world_model.encoder.model import EncoderConfig, ObservationEncoder, solve_ridge
from world_model.spec import RobotSpec

HEIGHT, WIDTH, LENGTH = 12, 24, 12


def simulate_dot(rng):
    """Return an episode of a dot that the actions accelerate, and its position and velocity (T, 2), in pixels."""
    actions = rng.uniform(-1, 1, (LENGTH - 1, 1)).astype(np.float32)
    velocity = rng.uniform(-0.6, 0.6) + 0.15 * np.append(0, actions.cumsum())
    position = rng.uniform(7, 17) + velocity.cumsum() - velocity.sum() / 2
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    opacity = np.exp(-((rows - 6) ** 2 + (columns - position[:, None, None]) ** 2) / 2)[..., None]
    background = np.linspace(*rng.uniform(0, 120, (2, 3)), WIDTH)  # a colour gradient
    frames = (background + opacity * (255 - background)).astype(np.uint8)
    episode = Episode({"top": frames, "proprio": np.zeros((LENGTH, 0), np.float32)}, actions, position > 17)
    return episode, torch.tensor(np.stack([position, velocity], axis=1), dtype=torch.float32)


def test_the_encoder_learns_position_and_velocity_over_varying_backgrounds():
    rng, update_count = np.random.default_rng(0), 450
    encoder = ObservationEncoder(
        EncoderConfig(image_size=12, channels=8, keypoints=24, grid_features=24, features=32, latent=16, width=64),
        RobotSpec({"top": [HEIGHT, WIDTH]}, 0, [-1.0], [1.0], []),
    )
    objective = EncoderObjective(encoder, time_scale := TimeScale(LENGTH), update_count)
    loaders = [lambda episode=episode: episode for episode, _ in map(simulate_dot, [rng] * 200)]
    batches = stream_windows(loaders, 16, rng, time_scale.horizon)
    objective.fit_input_statistics(batches, update_count)
    optimizer = torch.optim.Adam(objective.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, update_count)
    for windows in islice(objective.schedule_whitening(batches), update_count):
        optimizer.zero_grad()
        objective.compute_losses(windows)["loss"].backward()
        torch.nn.utils.clip_grad_norm_(objective.parameters(), 1)
        optimizer.step()
        schedule.step()
    objective.fit_output_statistics(batches, 16)

    # A linear probe, on new backgrounds. An episode's first frame shows no velocity.
    episodes, states = zip(*(simulate_dot(rng) for _ in range(60)), strict=True)
    features = torch.cat([encoder.encode_episode(episode.split_observations())[1:] for episode in episodes]).detach()
    features, targets = F.pad(features, (0, 1), value=1), torch.cat([state[1:] for state in states])
    unexplained = (features @ solve_ridge(features, targets, 1e-6) - targets).var(dim=0) / targets.var(dim=0)
    position_error, velocity_error = unexplained.tolist()
    assert position_error < 0.2 and velocity_error < 0.4  # before training, they are about 0.6 and 0.9


def test_the_pyramid_loss_is_lower_for_a_smaller_displacement():
    target, near, far = torch.zeros(3, 1, 1, 16, 16)
    target[..., 0, 0] = near[..., 1, 1] = far[..., 15, 15] = 1
    exact_loss, near_loss, far_loss = (compute_pyramid_loss(x, target) for x in (target, near, far))
    assert exact_loss == 0 < near_loss < far_loss
