"""The latent state, in torch and in ONNX."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from latentcbf import SafetyFilter
from latentcbf.config import (
    FilterConfig,
    LookaheadConfig,
    Thresholds,
)
from latentcbf.control.step import RESAMPLE_COUNT, FilterStep
from latentcbf.data.episode import Episode
from latentcbf.decision import Cause
from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.models.critic import Critic, ValueNetwork
from latentcbf.models.margin import Margin
from latentcbf.models.safety_model import SafetyModel
from latentcbf.training.feature_dataset import FeatureDataset
from world_model.dynamics.config import DynamicsConfig
from world_model.encoder.model import EncoderConfig, ObservationEncoder
from world_model.model import WorldModel
from world_model.spec import RobotSpec

LENGTH = 8


def make_checkpoint(proprio_size):
    spec = RobotSpec({"top": [12, 20]}, proprio_size, [-1.0], [1.0], [])
    encoder = ObservationEncoder(EncoderConfig(12, 4, 3, 2, 5, 4, 8), spec)
    model = WorldModel.from_encoder(encoder, DynamicsConfig(4, 8, 2, None, 0))
    size = model.feature_size
    safety_model = (
        SafetyModel(model, Margin(size, 8), Critic(size, 8, 1), ValueNetwork(size, 8)).eval().requires_grad_(False)
    )
    settings = FilterConfig("switch", 0.5, 0), LookaheadConfig(1, 1, 1, 1, 1, 0)
    return FilterCheckpoint(safety_model, Thresholds(0, 0.05, 1, 0, 0), *settings)


def make_episode(frames, proprio):
    actions = np.linspace(-1, 1, LENGTH - 1, dtype=np.float32)[:, None]
    return Episode({"top": frames.astype(np.uint8), "proprio": np.float32(proprio)}, actions, np.zeros(LENGTH, bool))


def compute_eager_latents(step, episode, dropped_steps=()):
    state, latents = torch.full((1, step.layout.size), torch.nan), []
    for t in range(LENGTH):
        if t:
            state = (
                step.layout.split_array(state)
                ._replace(executed_action=torch.tensor(episode.actions[t - 1 : t]))
                .to_array()
            )
        fault = torch.tensor([Cause.STALE_FRAME if t in dropped_steps else Cause.NONE])
        state, _ = step.observe(state, fault, *(torch.tensor(x[t : t + 1]) for x in episode.observations.values()))
        latents.append(step.layout.split_array(state).latent)
    return torch.cat(latents)


def compute_onnx_latents(safety_filter, episode, dropped_steps=()):
    safety_filter.reset()
    latents = []
    for t in range(LENGTH):
        observation = {key: array[t] for key, array in episode.observations.items()}
        if t in dropped_steps:
            observation["top"] = observation["top"] * np.nan
        safety_filter(observation, [0], episode.actions[t - 1] if t else None)
        latents.append(safety_filter.step.layout.split_array(torch.tensor(safety_filter.batch_filter.state)).latent)
    return torch.cat(latents)


@pytest.mark.parametrize("proprio_size", [0, 2])
def test_the_latent_equals_the_batch_encoding_of_the_episode(proprio_size):
    checkpoint, rng = make_checkpoint(proprio_size), np.random.default_rng(0)
    model, safety_filter = checkpoint.safety_model.world_model, SafetyFilter(checkpoint, device="cpu")
    for _ in range(2):  # `reset` must discard the previous episode's last frame
        episode = make_episode(rng.integers(256, size=(LENGTH, 12, 20, 3)), rng.normal(size=(LENGTH, proprio_size)))
        expected = FeatureDataset.encode_episode(model.encoder, episode, nominal=True).compute_latents(model.dynamics)
        assert torch.allclose(
            compute_eager_latents(FilterStep.from_checkpoint(checkpoint), episode), expected, atol=1e-4
        )
        assert torch.allclose(compute_onnx_latents(safety_filter, episode), expected, atol=1e-4)


def test_the_velocity_is_recovered_at_the_first_frame_after_dropped_frames():
    """The frame features change at a constant rate, so the mean change over a gap is the change in one step."""
    checkpoint = make_checkpoint(proprio_size=2)
    model = checkpoint.safety_model.world_model
    model.dynamics.log_emission.fill_(-60)  # the posterior equals the features
    safety_filter = SafetyFilter(checkpoint, device="cpu")
    episode = make_episode(np.full((LENGTH, 12, 20, 3), 90), np.outer(np.arange(LENGTH), [0.5, -1]))
    expected = FeatureDataset.encode_episode(model.encoder, episode, nominal=True).features
    for latents in (
        compute_eager_latents(FilterStep.from_checkpoint(checkpoint), episode, dropped_steps=(3, 4)),
        compute_onnx_latents(safety_filter, episode, dropped_steps=(3, 4)),
    ):
        is_equal = torch.isclose(latents[:, : model.feature_size], expected, atol=1e-4).all(dim=1)
        assert is_equal.tolist() == [t not in (3, 4) for t in range(LENGTH)]
    stationary_features = model.encoder(episode.split_observations()[0])
    assert (stationary_features - expected)[5].abs().max() > 0.01


@pytest.mark.parametrize("task", ["bag", "dubins"])
def test_observe_and_decide_modify_neither_their_inputs_nor_the_module(request, task):
    step = FilterStep.from_checkpoint(FilterCheckpoint.load(f"pretrained:{task}"))
    observation, action_size = request.getfixturevalue(f"{task}_env").reset(seed=0)[0], step.spec.action_size
    observations = [torch.tensor(observation[key][None]).float() for key in step.spec.shapes]  # `float()` can alias

    def copy_module_state():
        attributes = {(name, key): id(x) for name, module in step.named_modules() for key, x in vars(module).items()}
        return attributes, deepcopy(dict([*step.named_parameters(), *step.named_buffers()]))

    def call_twice(method, *inputs):
        expected_inputs, output = deepcopy(inputs), method(*inputs)
        torch.testing.assert_close((inputs, method(*inputs)), (expected_inputs, output), rtol=0, atol=0, equal_nan=True)
        return output

    expected_attributes, expected_tensors = copy_module_state()
    state, samples = torch.full((1, step.layout.size), torch.nan), torch.randn(1, RESAMPLE_COUNT, action_size)
    for cause in (Cause.NONE, Cause.STALE_FRAME, Cause.NONE):
        state, _ = call_twice(step.observe, state, torch.tensor([cause]), *observations)
        call_twice(step.decide, state, torch.full((1, action_size), 9.0), samples, *step.get_settings())
    attributes, tensors = copy_module_state()
    assert attributes == expected_attributes
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0, equal_nan=True)
