"""Split imported episodes into training, calibration (`held_out`) and test sets."""

import math

import numpy as np

from latentcbf.data.files import write_json
from latentcbf.data.label_resolution import EpisodeMetadata
from latentcbf.errors import TrainingValidationError
from latentcbf.training.calibration import compute_min_conformal_count
from latentcbf.training.validation import check_action_variety
from pipelines.config.schema import Config
from pipelines.engine.context import StageContext
from world_model.schema import serialize_config
from world_model.spec import RobotSpec

HELD_OUT_FRACTION, TEST_FRACTION = 0.2, 0.1  # of the failing episodes, and of the safe ones
MAX_HELD_OUT_FRACTION = 0.4  # of the failing episodes, if calibration requires more than HELD_OUT_FRACTION
MIN_EPISODE_COUNT, MIN_FRAME_COUNT = 20, 1000
SPEC_FILE_NAME = "spec.json"


def split_episodes(context: StageContext) -> None:
    """Write `split.json` with the episode indices of each set, stratified by label.

    The robot specification and the fingerprint of the episodes are written beside it, so that every later stage is out
    of date when they or their labels change, even if the sets do not.
    """
    config, run = context.config, context.run
    assert run.imported_store is not None
    episodes = run.imported_store.list_metadata()
    strata: dict[str, list[int]] = {"failing": [], "safe": [], "train_only": []}
    if repeated_indices := run.imported_store.find_repeated_indices():  # a copy could be trained on and held out
        print(f"split: {len(repeated_indices)} episodes are copies of earlier ones, and are not used")
    for index in np.random.default_rng(config.seed).permutation(len(episodes)).tolist():
        if index not in repeated_indices:
            strata[classify_episode(episodes[index], config.calibrate.lead_time_steps or 1)].append(index)
    calibration_count = 0  # a filter that is adapted already has a threshold
    if not run.initial_checkpoint:
        calibration_count = compute_min_conformal_count(config.calibrate.risk)
        check_dataset_size(config, episodes, len(strata["failing"]), calibration_count)
    actions = np.concatenate([run.imported_store.load(index, images=False).actions for index in range(len(episodes))])
    check_action_variety(actions.min(axis=0), actions.max(axis=0))

    split = {"train": strata.pop("train_only"), "held_out": [], "test": []}
    for stratum, indices in strata.items():
        held_out_end = max(round(HELD_OUT_FRACTION * len(indices)), calibration_count * (stratum == "failing"))
        test_end = held_out_end + math.ceil(TEST_FRACTION * len(indices)) * (len(indices) > 1)
        split["held_out"] += indices[:held_out_end]
        split["test"] += indices[held_out_end:test_end]
        split["train"] += indices[test_end:]
    write_json(context.output_directory / "split.json", {name: sorted(indices) for name, indices in split.items()})
    write_json(context.output_directory / "episodes.json", {"fingerprint": run.external_fingerprints["imported"]})
    spec = run.imported_store.fit_training_spec()
    print_clipped_actions(spec, actions)
    write_json(context.output_directory / SPEC_FILE_NAME, serialize_config(spec))


def print_clipped_actions(spec: RobotSpec, actions: np.ndarray) -> None:
    """Print each dimension in which some of the recorded `actions` (N, A) are outside the bounds of `spec`."""
    for dimension, (values, low, high) in enumerate(zip(actions.T, spec.action_low, spec.action_high, strict=True)):
        if outlier_count := np.count_nonzero((values < low) | (values > high)):
            print(
                f"split: action dimension {dimension} has {outlier_count} outliers in [{values.min():.4g}, "
                f"{values.max():.4g}], which are clipped to [{low:.4g}, {high:.4g}]; robot.low and robot.high set this"
            )


def classify_episode(episode: EpisodeMetadata, lead_time_steps: int) -> str:
    """Return `failing`, `safe`, or `train_only` for an episode that is unlabelled or fails before `lead_time_steps`."""
    if episode.first_failure is None:
        return "safe" if episode.labelled else "train_only"
    return "failing" if episode.first_failure >= lead_time_steps else "train_only"


def check_dataset_size(
    config: Config, episodes: list[EpisodeMetadata], failing_count: int, calibration_count: int
) -> None:
    """Raise `TrainingValidationError` if `episodes` are too few to train and calibrate a filter.

    `failing_count` of them fail after the lead time, and calibration requires `calibration_count` of those.
    """
    frame_count = sum(episode.frame_count for episode in episodes)
    label_hint = ""
    if unlabelled_count := sum(not episode.labelled for episode in episodes):
        label_hint = f"label the {unlabelled_count} unlabelled episodes with `latentcbf label` or labels=FILE.csv, or "
    if all(episode.first_failure is None for episode in episodes):
        raise TrainingValidationError(
            f"at least 1 episode must have a failure, got 0: {label_hint}collect episodes in which the robot fails"
        )
    if config.calibrate.check and (len(episodes) < MIN_EPISODE_COUNT or frame_count < MIN_FRAME_COUNT):
        raise TrainingValidationError(
            f"the dataset must have at least {MIN_EPISODE_COUNT} episodes and {MIN_FRAME_COUNT:,} frames, got "
            f"{len(episodes)} and {frame_count:,}: collect more, and aim for 300 episodes, half of them failing"
        )
    if failing_count < (required_count := math.ceil(calibration_count / MAX_HELD_OUT_FRACTION)):
        available_count = int(MAX_HELD_OUT_FRACTION * failing_count)
        risk_hint = f", or accept calibrate.risk={math.ceil(100 / (available_count + 1)) / 100}"
        raise TrainingValidationError(
            f"for calibrate.risk={config.calibrate.risk}, at least {required_count} episodes must fail at step "
            f"{config.calibrate.lead_time_steps or 1} or later, got {failing_count}: "
            f"{label_hint}collect {required_count - failing_count} more failures{risk_hint if available_count else ''}"
        )
