"""The imagined rollouts for the critic and for the nominal value, on the dynamics z′ = z + a."""

import pytest
import torch

from latentcbf.training.nominal_actions import NominalActions, NominalChunks
from latentcbf.training.nominal_value import compute_realized_values, sample_planned_examples
from latentcbf.training.replay_buffer import MixedRolloutSampler


@pytest.fixture
def model(make_known_model):
    return make_known_model(torch.add)


@pytest.fixture
def make_random_walks(make_dataset):
    """Episode i starts at z = 100 i, and fails from step 10. The first half of the episodes are the policy's."""

    def make_data(episode_count=20, length=12):
        actions, indices = torch.rand(episode_count, length, 1), torch.arange(episode_count)
        features = 100 * indices[:, None, None] + actions.cumsum(dim=1) - actions
        failure = (torch.arange(length) > 9).expand(episode_count, -1)
        return make_dataset(features, actions, failure, nominal=indices < episode_count // 2)

    return make_data


def compute_fallback(z):
    return torch.full_like(z, -0.25)


@pytest.mark.parametrize("fraction", [0, 0.25, 0.5, 1])
def test_nominal_rollouts_replay_the_actions_of_their_own_states_and_then_the_fallback(
    model, make_random_walks, fraction
):
    data = make_random_walks()
    sampler = MixedRolloutSampler(model, NominalActions(data, horizon=4), fraction, disturbance=0)
    rollouts = sampler.sample_rollouts(200, compute_fallback, max_nominal_steps=4)
    assert rollouts.is_nominal.float().mean() == fraction
    for path, prefix_steps, is_nominal in zip(
        rollouts.latents[..., 0], rollouts.prefix_steps, rollouts.is_nominal, strict=True
    ):
        expected = (path[prefix_steps:-1] - 0.25).clamp(min=0)  # 0 is the lowest latent in the data
        assert torch.allclose(path[prefix_steps + 1 :], expected, atol=1e-3)
        if is_nominal:
            row = int((data.features[:, 0] - path[0]).abs().argmin())
            assert data.nominal[row]
            assert torch.allclose(path[: prefix_steps + 1], data.features[row : row + prefix_steps + 1, 0], atol=1e-3)


def test_imagined_latents_stay_within_the_range_of_the_data(model, make_random_walks):
    data = make_random_walks(episode_count=1)
    sampler = MixedRolloutSampler(model, NominalActions(data, horizon=8), nominal_fraction=0.5, disturbance=1)
    latents = sampler.sample_rollouts(200, torch.ones_like, max_nominal_steps=2).latents
    assert (latents.min().item(), latents.max().item()) == pytest.approx((0, data.features.max().item()), abs=1e-5)


def test_a_given_policys_chunks_replace_the_logged_actions(model, make_random_walks):
    data, rows = make_random_walks(), torch.tensor([15, 40])
    nominal = NominalActions(data, 4, NominalChunks(rows, torch.tensor([[-0.5], [-1]]).expand(2, -1, -1)))
    rollouts = MixedRolloutSampler(model, nominal, 1, disturbance=0).sample_rollouts(
        40, compute_fallback, max_nominal_steps=4
    )
    assert rollouts.latents[:, 0, 0].unique().tolist() == pytest.approx(data.features[rows, 0].tolist())
    is_prefix = torch.arange(4) < rollouts.prefix_steps[:, None]
    expected = torch.where(is_prefix, torch.tensor([-0.5, -1, -1, -1]), -0.25)
    assert torch.allclose(rollouts.latents[..., 0].diff(), expected, atol=1e-3)

    examples = sample_planned_examples(model.dynamics, lambda z: z[..., 0], lambda z, margin: margin, nominal, 1, 64)
    z, _, target = next(examples)  # the margin is z, and it is lowest where the chunk ends
    assert torch.allclose(target, torch.where(z[:, 0] < 200, *data.features[rows, 0]) - 3.5, atol=1e-3)


def test_realised_values_stop_at_the_end_of_each_episode(make_random_walks):
    data = make_random_walks(episode_count=2, length=3)
    assert compute_realized_values(data, torch.tensor([3.0, 1, 2, 0, -5, 4]), 1).tolist() == [1, 1, 2, -5, -5, 4]


def test_row_masks_stop_at_the_end_of_an_episode(make_random_walks):
    data = make_random_walks(episode_count=2)
    assert data.find_rows_near_label_change(2).nonzero()[:, 0].tolist() == [8, 9, 10, 11, 20, 21, 22, 23]
    assert data.find_rows_before_failure(3).nonzero()[:, 0].tolist() == [7, 8, 9, 19, 20, 21]
