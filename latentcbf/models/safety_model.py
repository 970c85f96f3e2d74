"""The networks of one filter: a world model, and the margin and values of its latents."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from latentcbf.models.conditional import select_where
from latentcbf.models.context import ContextModel
from latentcbf.models.critic import Critic, ValueNetwork
from latentcbf.models.legacy_ensemble import DynamicsEnsemble, UncertaintyAwareCritic
from latentcbf.models.margin import Margin
from latentcbf.models.ood import OodModel
from latentcbf.models.steering import SteeringModel
from latentcbf.models.time_to_goal import TimeToGoal
from world_model.model import WorldModel
from world_model.serialization import SerializableModule

DIRECTORY_BY_KIND = {
    WorldModel.kind: "world_model",
    Margin.kind: "margin",
    Critic.kind: "critic",
    ValueNetwork.kind: "nominal_value",
    TimeToGoal.kind: "progress",
    DynamicsEnsemble.kind: "familiarity",
    UncertaintyAwareCritic.kind: "cautious_critic",
    OodModel.kind: "competence",
    SteeringModel.kind: "steering",
    ContextModel.kind: "context",
}
REQUIRED_NETWORKS = (WorldModel, Margin, Critic, ValueNetwork)


class SafetyModel(nn.Module):
    """Evaluates latents z and normalised actions. Only filters of formats 2 and 3 can have an `ensemble`.

    With a `context` model, z may be a latent in context. The dynamics, V and the fallback then follow its gains.
    """

    def __init__(
        self,
        world_model: WorldModel,
        margin: Margin,
        critic: Critic,
        nominal_value: ValueNetwork,
        time_to_goal: TimeToGoal | None = None,
        ood_model: OodModel | None = None,
        ensemble: DynamicsEnsemble | None = None,
        ensemble_critic: UncertaintyAwareCritic | None = None,
        steering: SteeringModel | None = None,
        context: ContextModel | None = None,
    ) -> None:
        super().__init__()
        self.world_model, self.margin, self.critic, self.nominal_value = world_model, margin, critic, nominal_value
        self.time_to_goal, self.ood_model, self.steering = time_to_goal, ood_model, steering
        self.ensemble, self.ensemble_critic, self.context = ensemble, ensemble_critic, context

    @property
    def networks(self) -> dict[str, SerializableModule]:
        """The networks by directory name. Each follows the networks that it was trained on."""
        optional_networks = self.time_to_goal, self.ensemble, self.ensemble_critic, self.ood_model, self.steering
        networks = self.world_model, self.margin, self.critic, self.nominal_value, *optional_networks, self.context
        return {DIRECTORY_BY_KIND[network.kind]: network for network in networks if network is not None}

    def get_context_model(self, z: Tensor) -> ContextModel | None:
        """Return the context model if `z` (..., Z) is a latent in context, and otherwise None."""
        return self.context if int(z.shape[-1]) > self.world_model.latent_size else None

    def predict_next_latent(self, z: Tensor, action: Tensor) -> Tensor:
        """Return f(z, a) (B, Z), for `z` (B, Z) and `action` (B, A)."""
        context, dynamics = self.get_context_model(z), self.world_model.dynamics
        return context.step(dynamics, z, action) if context else dynamics.step(z, action)

    def compute_value(self, z: Tensor, margin: Tensor | None = None) -> Tensor:
        """Return the avoid value V (...) of `z` (..., Z): the lowest future `margin` under the fallback policy."""
        margin = self.margin(z) if margin is None else margin
        value = self.critic.value(z, margin)
        if context := self.get_context_model(z):  # a loss of control authority cannot raise the value
            (value,) = select_where(z[..., -1] > 0, (torch.minimum(value, context.value(z, margin)), value))
        return value

    def compute_nominal_value(self, z: Tensor) -> Tensor:
        """Return the lowest future margin (...) from `z` (..., Z) under the unfiltered nominal policy."""
        return self.nominal_value(z, self.margin(z))

    def compute_ensemble_value(self, z: Tensor) -> Tensor:
        """Return the avoid value (B,) of `z` (B, Z) for the margin that the ensemble's disagreement caps."""
        assert self.ensemble_critic and self.ensemble
        return self.ensemble_critic.value(z, torch.minimum(self.margin(z), self.ensemble(z)))

    def compute_fallback(self, z: Tensor, threshold: Tensor | float) -> Tensor:
        """Return the fallback action (B, A). The ensemble critic's is preferred where its Q is at least `threshold`."""
        fallback = self.critic.compute_fallback(z)
        if context := self.get_context_model(z):
            (fallback,) = select_where(z[:, -1:] > 0, (context.compute_fallback(z), fallback))
        if self.ensemble_critic is None:
            return fallback
        ood_fallback = self.world_model.action_normalizer.project_action(self.ensemble_critic.compute_fallback(z))
        return torch.where(self.compute_q(z, ood_fallback[:, None]) >= threshold, ood_fallback, fallback)

    def imagine_held_actions(self, z: Tensor, actions: Tensor, steps: int) -> list[Tensor]:
        """Return the latents (B N, Z) after each of `steps` steps from z (B, Z), under each of `actions` (B, N, A)."""
        rows, flat_actions = z[:, None].expand(-1, int(actions.shape[1]), -1).flatten(0, 1), actions.flatten(0, 1)
        return [rows := self.predict_next_latent(rows, flat_actions) for _ in range(steps)]

    def evaluate_next_state(self, function: Callable[[Tensor], Tensor], z: Tensor, actions: Tensor) -> Tensor:
        """Return `function`(f(z, a)) (B, N), for `z` (B, Z) and `actions` (B, N, A)."""
        return function(self.imagine_held_actions(z, actions, 1)[0]).reshape(*map(int, actions.shape[:2]))

    def compute_q(self, z: Tensor, actions: Tensor, hold_steps: int = 1) -> Tensor:
        """Return Q (B, N): the safety of holding each of `actions` (B, N, A) for `hold_steps`, before the fallback."""
        if self.critic.q:
            return self.critic.compute_q(z, actions, self.margin(z))
        path = self.imagine_held_actions(z, actions, hold_steps)
        if hold_steps == 1:
            q = self.compute_value(path[0])
        else:
            margins = self.margin(torch.cat(path)).reshape(hold_steps, -1)
            q = torch.minimum(self.compute_value(path[-1], margins[-1]), margins.amin(dim=0))
        q = q.reshape(*map(int, actions.shape[:2]))
        if self.get_context_model(z):  # the gains lag a change, as after a blocked motion, so they can only lower Q
            latent, context = z[:, : self.world_model.latent_size], z[:, self.world_model.latent_size :]
            plain_q = self.compute_q(latent, actions, hold_steps)
            (q,) = select_where(context.abs().sum(dim=1, keepdim=True) > 0, (torch.minimum(q, plain_q), plain_q))
        return q

    def save(self, directory: Path) -> None:
        """Write each network to its subdirectory of `directory`."""
        saved_networks: list[SerializableModule] = []
        for name, network in self.networks.items():
            network.save(directory / name, *saved_networks)
            saved_networks.append(network)

    @classmethod
    def load(cls, directories: Mapping[str, Path]) -> Self:
        """Load the networks in `directories`, by name. Each must have been trained on the ones that it reads."""

        def load_network(network_type: type[SerializableModule], *inputs: SerializableModule) -> Any:
            name = DIRECTORY_BY_KIND[network_type.kind]
            is_expected = name in directories or network_type in REQUIRED_NETWORKS
            return network_type.load(directories[name], *inputs) if is_expected else None

        world_model = load_network(WorldModel)
        margin, ensemble = load_network(Margin, world_model), load_network(DynamicsEnsemble, world_model)
        return cls(
            world_model,
            margin,
            load_network(Critic, world_model, margin),
            load_network(ValueNetwork, world_model, margin),
            load_network(TimeToGoal, world_model),
            load_network(OodModel, world_model),
            ensemble,
            load_network(UncertaintyAwareCritic, world_model, margin, ensemble),
            load_network(SteeringModel, world_model),
            load_network(ContextModel, world_model, margin),
        )
