import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler

from policies import DiffusionConfig, DiffusionPolicy
from policies.diffusion import build_noise_schedule


def test_policy_learns_bimodal_actions_in_robot_units():
    config = DiffusionConfig(8, 2, 2, 64, 2, 2, 1, train_timesteps=100, sample_timesteps=10, noise_draws=1)
    policy = DiffusionPolicy(config, {"proprio": (1,)}, actions=1)
    batch = {
        "proprio": torch.zeros(128, 1),
        "actions": torch.tensor([100.0, 300.0]).repeat_interleave(128).reshape(128, 2, 1),
    }
    policy.fit_normalization(batch)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    for _ in range(300):
        optimizer.zero_grad()
        policy.loss(batch)["loss"].backward()
        optimizer.step()
    samples = policy.plan({"proprio": np.zeros(1)}, 200)[:, 0, 0]
    assert np.mean(np.abs(samples - 100) < 20) > 0.25 and np.mean(np.abs(samples - 300) < 20) > 0.25
    assert np.mean(np.abs(samples - 200) < 50) < 0.05


def test_reloaded_policy_executes_prefix_of_same_plan(bag_env, tmp_path):
    observation, policy = bag_env.reset(seed=0)[0], DiffusionPolicy.load("pretrained:bag")
    policy.save(tmp_path)
    loaded_policy = DiffusionPolicy.load(tmp_path)
    torch.manual_seed(1)
    plan = policy.plan(observation, 1)
    torch.manual_seed(1)
    assert plan.shape == (1, 16, 7)
    assert np.array_equal([loaded_policy.act(observation) for _ in range(8)], plan[0, :8])


def test_invalid_source_and_observation_raise_value_error(bag_env, tmp_path):
    with pytest.raises(ValueError, match="cannot load a policy"):
        DiffusionPolicy.load(tmp_path)
    with pytest.raises(ValueError, match="'image'"):
        DiffusionPolicy.load("pretrained:dubins").act(bag_env.reset(seed=0)[0])


def test_sampling_matches_ddim_scheduler(dubins_env):
    observation, policy = dubins_env.reset(seed=0)[0], DiffusionPolicy.load("pretrained:dubins").requires_grad_(False)
    torch.manual_seed(1)
    chunks, context = (
        torch.randn(3, 16, 1),
        policy._encode_context({k: torch.tensor(v)[None] for k, v in observation.items()}),
    )
    scheduler = DDIMScheduler(
        100, beta_schedule="squaredcos_cap_v2", prediction_type="sample", timestep_spacing="trailing"
    )
    scheduler.set_timesteps(10)
    assert torch.equal(policy.cumulative_alphas, scheduler.alphas_cumprod)
    for t in scheduler.timesteps:
        clean = policy.denoiser(chunks, t, context)
        chunks = scheduler.step(clean, t, chunks, use_clipped_model_output=True).prev_sample
    torch.manual_seed(1)
    assert np.allclose(policy.plan(observation, 3), 2 * chunks, atol=1e-4)


@pytest.mark.parametrize("step_count", [1, 7, 10, 16, 61, 100])
def test_each_ddim_step_reaches_the_noise_level_of_the_next_timestep(step_count):
    cumulative_alphas, steps = build_noise_schedule(DiffusionConfig(8, 2, 2, 8, 1, 2, 1, 100, step_count, 1))
    alphas = [*(cumulative_alphas[timestep].item() for timestep, *_ in steps), 1]
    assert len(steps) == step_count
    for (_, noisy_weight, clean_weight), alpha, next_alpha in zip(steps, alphas, alphas[1:], strict=False):
        assert noisy_weight * alpha**0.5 + clean_weight == pytest.approx(next_alpha**0.5, abs=1e-5)
        assert noisy_weight * (1 - alpha) ** 0.5 == pytest.approx((1 - next_alpha) ** 0.5, abs=1e-5)
