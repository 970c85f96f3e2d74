"""The latent dynamics: a state-space model whose stochastic state lies in the space of the state features.

    hidden state   hₜ = f(hₜ₋₁, sₜ₋₁, aₜ₋₁)
    prior          sₜ ~ N(sₜ₋₁ + μ(hₜ), σ²(hₜ))
    emission       eₜ ~ N(sₜ, r²)
    posterior      the Kalman update of the prior by eₜ

The posterior is exact, so the ELBO is the likelihood of eₜ. A latent is z = (mean of s, h). A predictor computes hₜ,
μ and σ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from world_model.dynamics.config import DynamicsConfig
from world_model.dynamics.rssm import RssmPredictor
from world_model.dynamics.transformer import TransformerPredictor
from world_model.layers import build_mlp, compute_masked_cross_entropy, compute_masked_mean

PREDICTORS: dict[str, Callable[[DynamicsConfig, int, int], Any]] = {
    "rssm": RssmPredictor,
    "transformer": TransformerPredictor,
}


class LatentUpdate(NamedTuple):
    """The result of one prediction and its correction by an observation."""

    prior: Tensor  # (B, Z)
    posterior: Tensor  # (B, Z)
    negative_log_likelihood: Tensor  # (B,) of the observed features
    error: Tensor  # (B,) their distance from the prior, in its standard deviations


def compute_variance(variance_logit: Tensor) -> Tensor:
    """Return σ² for a predictor's output. The offset makes the initial variance small."""
    return (variance_logit - 5).clamp(-12, 3).exp()


class Dynamics(nn.Module):
    """Predicts latents (B, `latent_size`) under normalised actions, and corrects them with state features."""

    def __init__(self, config: DynamicsConfig, feature_size: int, action_size: int) -> None:
        super().__init__()
        self.predictor = PREDICTORS[config.kind](config, feature_size, action_size)
        self.config, self.feature_size = config, feature_size
        self.latent_size: int = feature_size + self.predictor.hidden_size
        self.log_emission = nn.Parameter(torch.full((feature_size,), -8.0))  # log r²
        self.failure = build_mlp(self.latent_size, 64, 1, 1)

    def create_initial_latent(self, features: Tensor) -> Tensor:
        """Return the latent (..., Z) for the `features` (..., F) of an episode's first observation."""
        hidden_state = features.new_zeros(*features.shape[:-1], self.latent_size - self.feature_size)
        return torch.cat([features, hidden_state], dim=-1)

    def step(self, z: Tensor, action: Tensor, noise_scale: float = 0) -> Tensor:
        """Return f(z, a): the prior's mean, plus Gaussian noise of `noise_scale` times its standard deviation."""
        state, hidden_state, variance_logit = self._predict(z, action)
        if noise_scale:
            state = state + noise_scale * compute_variance(variance_logit).sqrt() * torch.randn_like(state)
        return torch.cat([state, hidden_state], dim=-1)

    def observe(self, z: Tensor, action: Tensor, features: Tensor) -> LatentUpdate:
        """Update `z` (B, Z), given that `action` (B, A) led to the observed `features` (B, F)."""
        state, hidden_state, variance_logit = self._predict(z, action)
        prior_variance = compute_variance(variance_logit)
        total_variance, innovation = prior_variance + self.log_emission.exp(), features - state
        posterior_state = state + prior_variance / total_variance * innovation
        squared_error = (innovation.square() / total_variance).mean(dim=-1)
        negative_log_likelihood = 0.5 * (squared_error + total_variance.log().mean(dim=-1))
        prior, posterior = (torch.cat([mean, hidden_state], dim=-1) for mean in (state, posterior_state))
        return LatentUpdate(prior, posterior, negative_log_likelihood, squared_error.sqrt())

    def observe_sequence(self, features: Tensor, actions: Tensor, is_first: Tensor) -> tuple[Tensor, Tensor]:
        """Return posteriors (B, T, Z) and negative log-likelihoods (B, T - 1). `is_first` marks episode starts."""
        initial_latents = self.create_initial_latent(features)
        latents, losses = [initial_latents[:, 0]], []
        for t in range(1, features.shape[1]):
            update = self.observe(latents[-1], actions[:, t - 1], features[:, t])
            latents.append(torch.where(is_first[:, t, None], initial_latents[:, t], update.posterior))
            losses.append(update.negative_log_likelihood)
        return torch.stack(latents, dim=1), torch.stack(losses, dim=1)

    def imagine(self, z: Tensor, actions: Tensor) -> Tensor:
        """Return the latents (B, T, Z) that follow `z` (B, Z) under `actions` (B, T, A)."""
        return torch.stack([z := self.step(z, action) for action in actions.unbind(1)], dim=1)

    def compute_losses(self, features: Tensor, actions: Tensor, failure: Tensor, is_first: Tensor) -> dict[str, Tensor]:
        """Return the losses on windows (B, context + horizon, ...). Action t follows features t; NaN is no label."""
        context, horizon = self.config.context, features.shape[1] - self.config.context
        observed, negative_log_likelihoods = self.observe_sequence(features[:, :context], actions, is_first)
        likelihood = compute_masked_mean(negative_log_likelihoods, ~is_first[:, 1:context])

        # Each window is also predicted in open loop from a random step, as the critic's rollouts are.
        rows = torch.arange(len(features), device=features.device)[:, None]
        start_steps = torch.randint(context, (len(features), 1), device=features.device)
        future_steps = start_steps + 1 + torch.arange(horizon, device=features.device)
        imagined = self.imagine(observed[rows, start_steps][:, 0], actions[rows, future_steps - 1])
        is_same_episode = is_first[rows, future_steps].cumsum(dim=1) == 0
        error = imagined[..., : self.feature_size] - features[rows, future_steps]
        open_loop = compute_masked_mean((error.square().sum(dim=-1) + 1e-4).sqrt(), is_same_episode)

        losses = {"loss": 0.05 * likelihood + open_loop, "likelihood": likelihood, "open_loop": open_loop}
        if self.config.failure_weight:
            logits = self.failure(torch.cat([observed, imagined], dim=1))[..., 0]
            future_labels = torch.where(is_same_episode, failure[rows, future_steps], torch.nan)
            labels = torch.cat([failure[:, :context], future_labels], dim=1)
            losses["failure"] = compute_masked_cross_entropy(logits, labels)
            losses["loss"] = losses["loss"] + self.config.failure_weight * losses["failure"]
        return losses

    def _predict(self, z: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        state, hidden_state = z.split([self.feature_size, self.latent_size - self.feature_size], dim=-1)
        hidden_state, prior = self.predictor(state, hidden_state, action)
        change, variance_logit = prior.split(self.feature_size, dim=-1)
        return state + 0.2 * change, hidden_state, variance_logit
