"""Train the steering model again, on the outcomes of steered episodes.

A policy that commits to a mode never succeeds in some scenes. Its own episodes then suggest that the scene causes the
failure, and show no action that prevents it. Steering succeeds in a few of those scenes, and each round adds more.
The stalls show the nominal Q where a correction is too small.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from latentcbf.models.checkpoint import FilterCheckpoint
from latentcbf.models.steering import SteeringModel
from latentcbf.training.config import RegressionConfig
from latentcbf.training.feature_dataset import FeatureDataset
from latentcbf.training.loop import Trainer
from latentcbf.training.steering import train_steering_model
from latentcbf.training.threshold_search import Candidate, EpisodeJob, EpisodeOutcome
from latentcbf.training.time_scale import TimeScale
from world_model.model import WorldModel

EPISODE_WEIGHT = 3  # of a steered episode, beside an episode of the policy

JobRunner = Callable[[list[EpisodeJob]], list[tuple[EpisodeOutcome, FeatureDataset | None]]]


def load_refined_filter(filter_directory: Path, steering_round: int) -> FilterCheckpoint:
    """Load the filter in `filter_directory`, with the steering model of `steering_round`."""
    checkpoint = FilterCheckpoint.load(filter_directory)
    checkpoint.safety_model.steering = SteeringModel.load(filter_directory / f"steering-{steering_round}")
    return checkpoint


def label_steered_episode(data: FeatureDataset, time_scale: TimeScale) -> FeatureDataset:
    """Return the episode `data` as the policy's own. With no success, it fails at step T or at its end."""
    is_late = (data.time >= time_scale.steps) | (data.remaining == 0)
    return replace(data, nominal=data.time >= 0, failure=data.failure | (is_late & ~data.success))


class SteeringRefiner:
    """Writes each round's model to `filter_directory`. `data` has the policy's unfiltered episodes."""

    def __init__(
        self,
        run_jobs: JobRunner,
        world_model: WorldModel,
        data: FeatureDataset,
        time_scale: TimeScale,
        config: RegressionConfig,
        trainer: Trainer,
        filter_directory: Path,
    ) -> None:
        self.run_jobs, self.world_model, self.config, self.directory = run_jobs, world_model, config, filter_directory
        self.time_scale = time_scale
        self.trainer, self.datasets = replace(trainer, checkpoint_directory=None), [data.select_rows(data.nominal)]

    def __call__(self, candidates: Sequence[Candidate], episode_count: int) -> None:
        """Run `episode_count` new episodes under `candidates` in turn, and write the model of the next round."""
        steering_round, world_model = candidates[0].steering_round, self.world_model
        indices = range(steering_round * episode_count, (steering_round + 1) * episode_count)
        results = self.run_jobs(
            [EpisodeJob(candidates[index % len(candidates)], index, "refinement") for index in indices]
        )
        self.datasets += EPISODE_WEIGHT * [label_steered_episode(data, self.time_scale) for _, data in results if data]
        model = SteeringModel(world_model.feature_size, world_model.spec.action_size, self.config.width)
        data, is_binary = FeatureDataset.concatenate(self.datasets), world_model.action_normalizer.binary
        train_steering_model(model, data, is_binary, self.config.fit, self.trainer)
        model.save(self.directory / f"steering-{steering_round + 1}", world_model)
