"""An image-conditioned diffusion policy that predicts chunks of actions (Chi et al., 2023)."""

import json
from collections import deque
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from policies.networks import CameraEncoder, Denoiser

FORMAT_VERSION = 1
PRETRAINED_DIRECTORY = Path(__file__).with_name("pretrained")


@dataclass(frozen=True)
class DiffusionConfig:
    """Architecture and sampling parameters of `DiffusionPolicy`. See also `CameraEncoder` and `Denoiser`."""

    image_size: int
    channels: int
    keypoints: int
    width: int
    depth: int
    horizon: int  # actions per predicted chunk
    execute: int  # actions executed before replanning
    train_timesteps: int
    sample_timesteps: int
    noise_draws: int  # noise samples per training frame; encoding the images costs more than denoising
    deep: bool = False  # add a layer to each camera encoder, to separate task objects from clutter
    velocities: int = 0  # number of leading action dimensions whose cumulative sum is also in the loss


def build_noise_schedule(config: DiffusionConfig) -> tuple[Tensor, list[tuple[Tensor, float, float]]]:
    """Return the cosine schedule's ᾱ at each timestep, and (timestep, noisy_weight, clean_weight) for each DDIM step.

    A DDIM step is linear, x ← noisy_weight·x + clean_weight·x̂₀, so both coefficients are precomputed. The network
    predicts the sample instead of the noise, which keeps 10-step sampling accurate. The tests compare the schedule
    with that of diffusers, which takes seconds to import.
    """
    train_count, sample_count = config.train_timesteps, config.sample_timesteps
    if not 1 <= sample_count <= train_count:
        raise ValueError(f"sample_timesteps must be in [1, train_timesteps={train_count}], got {sample_count}")
    signal_levels = np.cos((np.arange(train_count + 1) / train_count + 0.008) / 1.008 * np.pi / 2) ** 2
    betas = torch.tensor(1 - signal_levels[1:] / signal_levels[:-1]).clamp(max=0.999).float()
    cumulative_alphas, (noisy, clean) = (1 - betas).cumprod(dim=0), torch.eye(2)
    timesteps = torch.tensor(np.arange(train_count, 0, -train_count / sample_count)[:sample_count].round()).long() - 1
    alphas, steps = [*cumulative_alphas[timesteps], torch.tensor(1.0)], []
    for timestep, (alpha, next_alpha) in zip(timesteps, pairwise(alphas), strict=True):
        noise = (noisy - alpha**0.5 * clean) / (1 - alpha) ** 0.5
        noisy_weight, clean_weight = (next_alpha**0.5 * clean + (1 - next_alpha) ** 0.5 * noise).tolist()
        steps.append((timestep, noisy_weight, clean_weight))
    return cumulative_alphas, steps


class DiffusionPolicy(nn.Module):
    """A diffusion policy with observations and actions in the robot's units. It samples from torch's global RNG.

    Args:
        config: Architecture and sampling parameters.
        shapes: Shape for each observation key: (P,) for `proprio`, and (H, W, C) for each camera.
        actions: Action dimension A.
    """

    cumulative_alphas: Tensor
    proprio_mean: Tensor
    proprio_std: Tensor
    action_low: Tensor
    action_span: Tensor

    def __init__(self, config: DiffusionConfig, shapes: dict[str, tuple[int, ...]], actions: int) -> None:
        super().__init__()
        self.config, self.shapes, self.actions = config, {k: tuple(v) for k, v in shapes.items()}, actions
        self.cameras, (proprio,) = [key for key in shapes if key != "proprio"], shapes["proprio"]
        self.encoders = nn.ModuleList(
            CameraEncoder(config.image_size, config.channels, config.keypoints, config.deep, shapes[name][2])
            for name in self.cameras
        )
        input_size, width = 2 * config.keypoints * len(self.cameras) + proprio, config.width
        self.context = nn.Sequential(nn.Linear(input_size, width), nn.SiLU(), nn.Linear(width, width))
        self.denoiser = Denoiser(config.horizon * actions, width, config.depth, config.train_timesteps)
        cumulative_alphas, self.ddim_steps = build_noise_schedule(config)
        self.register_buffer("cumulative_alphas", cumulative_alphas, persistent=False)
        self.register_buffer("proprio_mean", torch.zeros(proprio))
        self.register_buffer("proprio_std", torch.ones(proprio))
        self.register_buffer("action_low", torch.zeros(actions))
        self.register_buffer("action_span", torch.ones(actions))
        self.queue: deque[np.ndarray] = deque()

    def reset(self) -> None:
        """Clear the action queue at the start of an episode."""
        self.queue.clear()

    def act(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        """Return the next action (A,), replanning from `observation` every `config.execute` steps."""
        if not self.queue:
            self.queue.extend(self.plan(observation, 1)[0, : self.config.execute])
        return self.queue.popleft()

    @torch.inference_mode()
    def plan(self, observation: dict[str, np.ndarray], n: int) -> np.ndarray:
        """Sample `n` independent action chunks (n, horizon, A) for one unbatched `observation`."""
        for key, shape in self.shapes.items():
            accepted_shapes = (shape, shape[:2]) if shape[2:] == (1,) else (shape,)
            if key not in observation or np.shape(observation[key]) not in accepted_shapes:
                received = np.shape(observation[key]) if key in observation else f"only the keys {[*observation]}"
                raise ValueError(f"observation[{key!r}] must have shape {shape}, got {received}")
        context = self._encode_context({key: torch.from_numpy(np.array(observation[key]))[None] for key in self.shapes})
        conditions = self.denoiser.compute_condition(torch.stack([step[0] for step in self.ddim_steps]), context)
        chunks, denoise_chunks = torch.randn(n, self.config.horizon * self.actions), self.denoiser.bind_weights()
        for condition, (_, noisy_weight, clean_weight) in zip(conditions, self.ddim_steps, strict=True):
            chunks = denoise_chunks(chunks, condition).clamp_(-1, 1).mul_(clean_weight).add_(chunks, alpha=noisy_weight)
        chunks = chunks.reshape(n, self.config.horizon, self.actions)
        return (self.action_low + (chunks + 1) / 2 * self.action_span).numpy()

    def loss(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return {"loss": scalar}: the denoising MSE plus 0.1 times the squared error of the integrated velocities.

        `batch` contains each observation key with a leading batch axis, and `actions` (B, horizon, A).
        """
        draw_count = self.config.noise_draws
        clean = 2 * (batch["actions"] - self.action_low) / self.action_span.clamp(min=1e-8) - 1
        clean, context = clean.repeat(draw_count, 1, 1), self._encode_context(batch).repeat(draw_count, 1)
        timesteps = torch.randint(self.config.train_timesteps, (len(clean),), device=clean.device)
        alphas = self.cumulative_alphas[timesteps, None, None]
        noisy = alphas**0.5 * clean + (1 - alphas) ** 0.5 * torch.randn_like(clean)
        error = self.denoiser(noisy, timesteps, context) - clean
        path_loss = error[..., : self.config.velocities].cumsum(dim=1).square().mean(dim=(0, 1)).sum()
        return {"loss": error.square().mean() + 0.1 * path_loss}

    @torch.no_grad()
    def fit_normalization(self, sample: dict[str, Tensor]) -> None:
        """Set the image, proprio and action normalization statistics from `sample`, a batch as in `loss`."""
        for name, encoder in zip(self.cameras, self.encoders, strict=True):
            assert isinstance(encoder, CameraEncoder)
            encoder.fit_normalization(sample[name])
        self.proprio_mean.copy_(sample["proprio"].mean(dim=0))
        self.proprio_std.copy_(sample["proprio"].std(dim=0).clamp(min=0.02))
        low, high = sample["actions"].flatten(0, 1).aminmax(dim=0)
        self.action_low.copy_(low)
        self.action_span.copy_(high - low)

    def save(self, directory: str | Path) -> None:
        """Write `weights.safetensors` and `config.json` to `directory`, creating it if necessary."""
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "weights.safetensors").write_bytes(save({name: x.cpu() for name, x in self.state_dict().items()}))
        header = {"kind": "policy", "format": FORMAT_VERSION, "shapes": self.shapes, "actions": self.actions}
        text = json.dumps(header | {"network": asdict(self.config)}, indent=2)
        (directory / "config.json").write_text(text + "\n", "utf-8")

    @classmethod
    def load(cls, source: str | Path) -> Self:
        """Load a policy in eval mode from `source`: a directory written by `save`, or `pretrained:<task>`."""
        scheme, _, name = str(source).partition(":")
        directory = PRETRAINED_DIRECTORY / name if scheme == "pretrained" else Path(source)
        try:
            header = json.loads((directory / "config.json").read_text("utf-8"))
            if header.get("kind") != "policy":
                raise ValueError(f"kind in config.json must be 'policy', got {header.get('kind')!r}")
            if header["format"] > FORMAT_VERSION:
                raise ValueError(
                    f"format in config.json must be <= {FORMAT_VERSION}, got {header['format']}: upgrade latentcbf"
                )
            policy = cls(DiffusionConfig(**header["network"]), header["shapes"], header["actions"])
            policy.load_state_dict(load_file(directory / "weights.safetensors"))
        except (OSError, ValueError, RuntimeError, KeyError, TypeError, SafetensorError) as error:
            raise ValueError(f"cannot load a policy from {source}: {error}") from error
        return policy.eval()

    def _encode_context(self, batch: dict[str, Tensor]) -> Tensor:
        keypoint_coordinates = [encoder(batch[name]) for name, encoder in zip(self.cameras, self.encoders, strict=True)]
        proprio = (batch["proprio"].float() - self.proprio_mean) / self.proprio_std
        return self.context(torch.cat([*keypoint_coordinates, proprio], dim=1))
