from itertools import islice

import numpy as np
import torch

from latentcbf.data.episode import Episode
from latentcbf.training.encoder import EncoderObjective
from latentcbf.training.frame_sampler import Windows, extract_window, stack_samples, stream_windows
from latentcbf.training.time_scale import TimeScale
from world_model.encoder.model import EncoderConfig, ObservationEncoder
from world_model.spec import RobotSpec


def make_episode(length, offset=0, failure_steps=(), labelled=True):
    """Observation t is `offset` + t. Action t is the next observation, like an absolute target."""
    values = offset + np.arange(length, dtype=np.float32)[:, None]
    return Episode({"proprio": values}, values[1:], np.isin(np.arange(length), failure_steps), labelled)


def test_a_window_aligns_frames_actions_and_labels():
    window = extract_window(make_episode(20, failure_steps=[7, 15]), t=5, gap=4, horizon=4)
    assert window["observations"]["proprio"][:, 0].tolist() == [4, 5, 6, 8, 9]
    assert window["actions"][:, 0].tolist() == [5, 6, 7, 8, 9, 10]
    assert window["proprio"][:, 0].tolist() == [5, 6, 7, 8, 9]
    assert window["steps_to_failure"].tolist() == [2, 1, 0, 7, 6]
    assert (window["gap"], window["remaining_steps"]) == (4, 14)


def test_a_window_at_the_end_of_an_episode_repeats_the_last_step():
    window = extract_window(make_episode(8), t=6, gap=3, horizon=3)
    assert window["observations"]["proprio"][:, 0].tolist() == [5, 6, 7, 6, 7]
    assert window["actions"][:, 0].tolist() == [6, 7, 7, 7, 7] and window["proprio"][:, 0].tolist() == [6, 7, 7, 7]
    assert (window["gap"], window["remaining_steps"]) == (1, 1) and np.isposinf(window["steps_to_failure"]).all()


def test_a_window_at_step_zero_has_no_previous_action_and_leaves_the_episode_unchanged():
    episode = make_episode(8)
    window = extract_window(episode, t=0, gap=2, horizon=2)
    assert window["observations"]["proprio"][:, 0].tolist() == [0, 0, 1, 1, 2]
    np.testing.assert_array_equal(window["actions"][:, 0], [np.nan, 1, 2, 3])
    assert np.isfinite(episode.actions).all()


def test_an_unlabelled_episode_has_unknown_steps_to_failure():
    assert np.isnan(extract_window(make_episode(8, labelled=False), t=2, gap=2, horizon=3)["steps_to_failure"]).all()


def test_an_absolute_action_at_step_zero_is_relative_to_the_proprioception():
    spec = RobotSpec({"top": [8, 8]}, 1, [0.0], [500.0], [], [0], max_target_delta=[4.0], proprio_to_target=[[1.0, 0]])
    objective = EncoderObjective(ObservationEncoder(EncoderConfig(8, 2, 2, 2, 2, 2, 4), spec), TimeScale(10), 1)
    samples = [extract_window(make_episode(10, offset=100), t, gap=2, horizon=3) for t in (0, 2)]
    windows = Windows(stack_samples([sample.pop("observations") for sample in samples]), **stack_samples(samples))
    assert objective.normalize_actions(windows)[..., 0].tolist() == [[0.25] * 4] * 2


def test_streamed_windows_stay_within_one_episode_and_oversample_failures():
    episodes = [make_episode(2), make_episode(200, 1000, [150]), make_episode(9, 2000, labelled=False)]
    batches = stream_windows([lambda e=e: e for e in episodes], 32, np.random.default_rng(0), horizon=4)
    starts = []
    for windows in islice(batches, 30):
        episode_indices, steps = np.divmod(windows.observations["proprio"][..., 0].long().numpy(), 1000)
        t, gap, lengths = steps[:, 1], windows.gap.numpy(), np.array([2, 200, 9])[episode_indices[:, 1]]
        assert (episode_indices == episode_indices[:, :1]).all() and (gap >= 1).all() and (gap <= 4).all()
        assert ([np.maximum(t - 1, 0), t, t + 1, t + gap - 1, t + gap] == steps.T).all()
        assert (windows.remaining_steps.numpy() == lengths - 1 - t).all()
        assert (windows.steps_to_failure[:, 0].isnan().numpy() == (episode_indices[:, 1] == 2)).all()
        assert (windows.actions[:, 0, 0].isnan().numpy() == (t == 0)).all()
        starts.append(windows.steps_to_failure[:, 0])
    assert (torch.cat(starts) <= 4).float().mean() > 0.1  # uniform sampling gives 0.024
