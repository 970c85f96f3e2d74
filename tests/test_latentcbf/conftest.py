"""Models and data with known answers, in which the state is the proprioception."""

from types import SimpleNamespace

import pytest
import torch

from latentcbf.models.safety_model import SafetyModel
from latentcbf.training.feature_dataset import FeatureDataset
from world_model.dynamics.config import DynamicsConfig
from world_model.dynamics.model import Dynamics
from world_model.encoder.base import Encoder
from world_model.model import WorldModel
from world_model.spec import RobotSpec

DYNAMICS = DynamicsConfig(hidden_size=1, width=4, context=2, horizon=None, failure_weight=0)


class ProprioEncoder(Encoder):
    history_size = 0

    def __init__(self, spec):
        super().__init__()
        self.spec, self.size = spec, spec.proprio_size

    def resize_frames(self, observation):
        return []

    def encode_frames(self, frames, proprio, patches=None):
        return proprio

    def encode_state(self, frame_features, change):
        return frame_features

    def standardize_proprio(self, proprio):
        return torch.nn.functional.pad(proprio, (1, 0))

    def get_mean_frames(self):
        return []

    def decode(self, features):
        return {}


class KnownDynamics(Dynamics):
    """z′ = `transition`(z, a), with no hidden state, the lowest process noise and no emission noise."""

    def __init__(self, transition, state_size, action_size):
        super().__init__(DYNAMICS, state_size, action_size)
        self.transition, self.latent_size = transition, state_size
        self.requires_grad_(False).log_emission.fill_(-60)

    def _predict(self, z, action):
        return self.transition(z, action), z[..., :0], torch.full_like(z, -60)


@pytest.fixture
def make_known_model():
    def make_model(transition, state_size=1, action_size=1):
        spec = RobotSpec({}, state_size, [-1.0] * action_size, [1.0] * action_size, [])
        model = WorldModel.from_encoder(ProprioEncoder(spec), DYNAMICS)
        model.dynamics, model.latent_size = KnownDynamics(transition, state_size, action_size), state_size
        return model

    return make_model


@pytest.fixture
def make_known_safety_model():
    """The value equals `margin`, and the fallback is −1 in every dimension."""

    def make_safety_model(model, margin):
        critic = SimpleNamespace(
            q=None,
            value=lambda z, margin: margin,
            compute_fallback=lambda z: -torch.ones(len(z), model.spec.action_size),
        )
        return SafetyModel(model, margin, critic, critic.value)

    return make_safety_model


@pytest.fixture
def make_dataset():
    """Build labelled data from `features` (episodes, T, F), `actions` (episodes, T, A) and `failure` (episodes, T)."""

    def make_data(features, actions, failure, nominal=True, success=False):
        episode_count, length = failure.shape
        time = torch.arange(length).repeat(episode_count)
        nominal, success = (torch.as_tensor(x).expand(length, episode_count).T.flatten() for x in (nominal, success))
        columns = features.flatten(0, 1), actions.flatten(0, 1), failure.flatten()
        return FeatureDataset(*columns, time >= 0, success, time, length - 1 - time, nominal)

    return make_data
