"""Two baselines: the filter's own networks in eager torch, and the published sizes as the authors call them.

The second has the `size=paper` networks with random weights. A step encodes the last five frames again, and scores a
fixed grid of candidates. An imagined rollout encodes five real frames, samples a chunk from the policy in half of the
rollouts, and then steps with a batch size of 1.
"""

from dataclasses import replace

import torch
from torch import Tensor

from latentcbf.backends.compiled_step import CompiledStep
from latentcbf.backends.device_program import DeviceMethod
from latentcbf.backends.signature import MethodModule
from latentcbf.models.critic import Critic, ValueNetwork
from latentcbf.models.margin import Margin
from latentcbf.models.safety_model import SafetyModel
from latentcbf.runtime.backend import CompiledMethod, MethodName
from pipelines.config.schema import Config
from policies import DiffusionPolicy
from world_model.encoder.model import ObservationEncoder
from world_model.model import WorldModel
from world_model.spec import RobotSpec

HISTORY_LENGTH = 5
HORIZON = 8  # steps of an imagined rollout, as published


class EagerStep(CompiledStep):
    """The same step, with no graph: every method runs in eager torch."""

    def compile_method(self, name: MethodName) -> CompiledMethod:
        if name not in self.compiled_methods:
            method, signature = self.prepare_method(name)
            self.compiled_methods[name] = DeviceMethod(MethodModule(method), [*signature.inputs], self.device)
        return self.compiled_methods[name]


class Baseline:
    """The networks of `config` for the robot `spec`, with a random history and `candidate_count` random actions."""

    def __init__(self, config: Config, spec: RobotSpec, candidate_count: int) -> None:
        cameras = {name: [config.task.image_size] * 2 for name in spec.cameras}
        spec = replace(spec, cameras=cameras, longest_side=None, one_channel_cameras=[])
        model = WorldModel(config.world_model.network, ObservationEncoder(config.encoder.network, spec))
        critic = Critic(model.latent_size, config.critic.width, spec.action_size, config.critic.depth)
        values = Margin(model.feature_size, config.margin.width), critic, ValueNetwork(model.latent_size, 1)
        self.safety_model, self.horizon = SafetyModel(model, *values).eval(), HORIZON
        self.policy = DiffusionPolicy(config.policy.network, spec.shapes, spec.action_size).eval()
        self.history = {key: torch.randint(256, (HISTORY_LENGTH, *shape)) for key, shape in spec.shapes.items()}
        self.history = {key: x.byte() if key in spec.cameras else x / 256 for key, x in self.history.items()}
        self.candidates = 2 * torch.rand(1, candidate_count + 1, spec.action_size) - 1

    def encode_history(self) -> Tensor:
        """Return the latent (1, Z) after the whole history."""
        model, is_first = self.safety_model.world_model, torch.zeros(1, HISTORY_LENGTH, dtype=torch.bool)
        return model.dynamics.observe_sequence(
            model.encoder.encode_episode([self.history])[None], self.candidates, is_first
        )[0][:, -1]

    def sample_chunk(self) -> Tensor:
        """Return one action chunk (T, A) of the policy."""
        return torch.from_numpy(self.policy.plan({key: x[-1].numpy() for key, x in self.history.items()}, 1)[0])

    @torch.inference_mode()
    def filter_action(self) -> Tensor:
        """Return the admissible candidate (A,) that is nearest to the first."""
        z = self.encode_history()
        value = self.safety_model.compute_q(z, self.safety_model.critic.compute_fallback(z)[:, None])
        q = self.safety_model.compute_q(z, self.candidates)
        distance = (self.candidates - self.candidates[:, :1]).norm(dim=-1)
        return self.candidates[0, distance.masked_fill(q < 0.9 * value, torch.inf).argmin()]

    def replan_action(self) -> None:
        """Sample a chunk, and filter one action."""
        self.sample_chunk()
        self.filter_action()

    @torch.inference_mode()
    def imagine_rollouts(self) -> None:
        """Imagine two rollouts of `horizon` steps: one of the policy, and one of the fallback policy."""
        for chunk in (self.sample_chunk(), None):
            z = self.encode_history()
            for t in range(self.horizon):
                action = self.safety_model.critic.compute_fallback(z) if chunk is None else chunk[t, None]
                self.safety_model.margin(z := self.safety_model.world_model.dynamics.step(z, action)).item()
