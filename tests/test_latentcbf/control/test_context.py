"""The estimate of the gains, for a point that drifts along x and is steered along y."""

import pytest
import torch

from latentcbf.control import context
from latentcbf.models.context import ContextModel, append_context
from latentcbf.models.critic import Critic
from latentcbf.training.context import create_context_model, estimate_gains
from latentcbf.training.replay_sample import mix_with_replay
from latentcbf.training.time_scale import TimeScale


def move_point(z, action, gains=(1, 1)):
    return z + 0.1 * torch.cat([gains[0] * torch.ones_like(action), gains[1] * action], dim=-1)


@pytest.fixture
def world_model(make_known_model):
    return make_known_model(move_point, state_size=2)


@pytest.fixture
def make_episodes(make_dataset):
    def make_data(gains):
        actions, z = 2 * torch.rand(20, 30, 1) - 1, torch.zeros(20, 2)
        states = [z, *(z := move_point(z, action, gains) for action in actions.unbind(1)[:-1])]
        return make_dataset(torch.stack(states, dim=1), actions, torch.zeros(20, 30, dtype=torch.bool))

    return make_data


@pytest.fixture
def model(world_model, make_episodes):
    return create_context_model(Critic(2, 8, 1), world_model, make_episodes((1, 1)), TimeScale(20))


def track_gains(model, dynamics, true_gains, step_count, columns=None):
    columns, z = torch.full((1, context.COLUMN_COUNT), torch.nan) if columns is None else columns, torch.zeros(1, 2)
    for action in 2 * torch.rand(step_count, 1, 1) - 1:
        predicted, motions = context.predict_motions(model, dynamics, z, action)
        statistics = context.compute_statistics(model, motions, move_point(z, action, true_gains) - predicted)
        columns = context.update_context(model, columns, statistics, torch.tensor([[True]]))
    return columns


@pytest.mark.parametrize(
    ("true_gains", "expected"),
    [((1.3, 0.6), (1.3, 0.6)), ((1, 1.4), (1, 1.4)), ((0.5, 0.1), (1, 0.5)), ((1.02, 0.98), (1, 1))],
)
def test_the_estimate_converges_within_its_range_and_outside_its_deadband(model, world_model, true_gains, expected):
    gains = context.get_gains(track_gains(model, world_model.dynamics, true_gains, 100))
    assert gains[0].tolist() == pytest.approx(expected, abs=0.03 * (expected != (1, 1)))


def test_the_estimate_ignores_an_invalid_step_and_an_outlier_and_forgets_a_shift(model, world_model):
    shifted = track_gains(model, world_model.dynamics, (1.3, 0.6), 100)
    invalid_statistics = torch.full((1, context.STATISTIC_COUNT), torch.nan)
    assert context.update_context(model, shifted, invalid_statistics, torch.tensor([[False]])).equal(shifted)
    after_collision = track_gains(model, world_model.dynamics, (-50, 50), 1, shifted)
    torch.testing.assert_close(*map(context.get_gains, (after_collision, shifted)), rtol=0, atol=0.01)
    assert context.get_gains(track_gains(model, world_model.dynamics, (1, 1), 150, shifted)).eq(1).all()


def test_the_dynamics_in_context_match_the_shifted_robot(model, world_model):
    z, action, gains = torch.randn(5, 2), torch.rand(5, 1), torch.tensor([[1.25, 0.7]]).expand(5, 2)
    next_z = model.step(world_model.dynamics, append_context(z, gains), action)
    torch.testing.assert_close(next_z, append_context(move_point(z, action, (1.25, 0.7)), gains))
    assert next_z[0, -1] == pytest.approx(1 - 0.7 / 1.25**2)


def test_a_new_context_model_equals_its_critic_and_is_stored_whole(world_model, make_episodes, tmp_path):
    critic, z = Critic(2, 8, 1), append_context(torch.randn(5, 2), torch.rand(5, 2) + 0.5)
    create_context_model(critic, world_model, make_episodes((1.1, 1)), TimeScale(20)).save(tmp_path)
    model = ContextModel.load(tmp_path)
    torch.testing.assert_close(model.value(z, z[:, 0]), critic.value(z, z[:, 0]))
    torch.testing.assert_close(model.compute_fallback(z), critic.compute_fallback(z))
    assert model.deadband.tolist() == pytest.approx([0.1, 0.04], abs=0.02)


def test_new_episodes_join_the_replay_with_actions_of_the_same_effect(
    model, world_model, make_episodes, make_known_safety_model
):
    safety_model, new, replay = make_known_safety_model(world_model, None), *map(make_episodes, [(1, 0.3), (1, 1)])
    safety_model.context = model
    assert estimate_gains(model, world_model.dynamics, new).tolist() == pytest.approx([1, 0.3], abs=0.02)
    mixed = mix_with_replay(new, replay, safety_model)
    assert len(mixed) == len(new) + len(replay)
    assert estimate_gains(model, world_model.dynamics, mixed).tolist() == pytest.approx([1, 1], abs=0.02)


def test_a_weak_action_gain_does_not_make_a_dangerous_action_safer(model, world_model, make_known_safety_model):
    safety_model = make_known_safety_model(world_model, lambda z: 1 - z[..., 1])
    safety_model.context, z = model, append_context(torch.zeros(1, 2), torch.tensor([[1, 0.5]]))
    model.value.g[-1].weight.detach().zero_(), model.value.g[-1].bias.detach().zero_()
    assert safety_model.compute_q(z, torch.tensor([[[1.0], [-1.0]]]))[0].tolist() == pytest.approx([0.9, 1.05])
