"""Refinement of the steering model, from episodes whose outcome depends on the sign of the action."""

from dataclasses import replace

import torch

from latentcbf.training.config import OptimizationConfig, RegressionConfig
from latentcbf.training.loop import Trainer
from latentcbf.training.replay_sample import load_replay_sample
from latentcbf.training.threshold_search import Candidate, EpisodeOutcome
from latentcbf.training.time_scale import TimeScale
from pipelines.simulation.steering_refinement import SteeringRefiner, load_refined_filter


def test_a_round_learns_from_the_successes_and_the_stalls_of_new_episodes(dubins_filter, tmp_path):
    data, jobs = load_replay_sample("pretrained:dubins", "held_out"), []
    episode = data.select_rows((data.time == 0).cumsum(dim=0) == 1)
    is_false = episode.time < 0

    def run_job(job):
        jobs.append(job)
        succeeded = job.episode_index % 2 == 0
        actions = torch.full_like(episode.actions, 0.5 if succeeded else -0.5)
        result = replace(episode, actions=actions, success=is_false | succeeded, failure=is_false, nominal=is_false)
        return EpisodeOutcome(False, succeeded, 0), result

    dubins_filter.checkpoint.save(tmp_path)
    world_model, config = (
        dubins_filter.step.safety_model.world_model,
        RegressionConfig(16, OptimizationConfig(80, 64, 2e-2)),
    )
    arguments = world_model, replace(episode, nominal=is_false), TimeScale(100), config, Trainer(), tmp_path
    SteeringRefiner(lambda batch: [*map(run_job, batch)], *arguments)([Candidate((), 1, 0.5, 0, steering_round=1)], 4)

    assert [(job.episode_index, job.stream) for job in jobs] == [(index, "refinement") for index in range(4, 8)]
    model = load_refined_filter(tmp_path, 2).safety_model.steering
    stall_q, success_q = model.compute_q(episode.features[:1], torch.tensor([[[-0.5], [0.5]]]))[0]
    assert stall_q < 0.2 and success_q > 0.8 and model.predict_successful_action(episode.features[:1]) > 0.3
