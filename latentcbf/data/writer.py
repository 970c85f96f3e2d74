"""Record episodes step by step from a control loop."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from latentcbf.data.action_kinds import apply_declaration
from latentcbf.data.declaration import ActionDeclaration
from latentcbf.data.episode import Episode, downscale_frames
from latentcbf.data.imported_store import ImportedEpisodeStore, append_episodes
from latentcbf.data.spec_inference import (
    DEFAULT_LONGEST_SIDE,
    MIN_IMAGE_SIDE,
    RESERVED_NAMES,
    is_one_channel_image,
    validate_spec_fields,
)
from latentcbf.errors import DataError
from latentcbf.observations import Observation, parse_observation, parse_vector
from world_model.spec import RobotSpec


class EpisodeWriter:
    """Appends episodes to the run directory `run_dir`, as `latentcbf import` does. Each is on disk when `end` returns.

    Every image in an observation is a camera: (H, W, 3), (H, W, 1), or (H, W) with both sides at least 16. If `run_dir`
    has episodes, only their one-channel cameras are kept. `proprio` is the proprioception, and other keys are ignored.

    The other arguments are the `robot.*` settings of the same names: `absolute` and `binary` list action dimensions,
    `low`, `high` and `names` have one value per dimension, and `rate` is in Hz. They default to those of the existing
    episodes. Kinds that are not declared are inferred before training, which stops if one is ambiguous.

    As a context manager, it stores an unfinished episode on exit and updates `summary.json`.
    """

    def __init__(
        self,
        run_dir: str | Path,
        absolute: Sequence[int] | bool | None = None,
        binary: Sequence[int] | None = None,
        *,
        low: Sequence[float] | None = None,
        high: Sequence[float] | None = None,
        names: Sequence[str] | None = None,
        rate: float | None = None,
    ) -> None:
        self.run_dir = Path(run_dir).expanduser()
        self.run_dir.mkdir(parents=True, exist_ok=True)
        store = ImportedEpisodeStore.find_in(self.run_dir)
        self.declaration = ActionDeclaration(
            absolute if absolute is None or isinstance(absolute, bool) else [*map(int, absolute)],
            None if binary is None else [*map(int, binary)],
            None if low is None else [*map(float, low)],
            None if high is None else [*map(float, high)],
            None if names is None else [*map(str, names)],
            None if rate is None else float(rate),
        )
        if store and not store.has_pending_kinds:
            store.update_declaration(self.declaration)
        self._existing_spec = store.spec if store else None
        self.spec: RobotSpec | None = None
        self.discard()

    def step(self, observation: Observation, action: ArrayLike, failure: bool | None = None) -> None:
        """Record `observation`, its `failure` label, and the `action` (A,) executed after it, in the robot's units."""
        self.spec = self.spec or self._infer_spec(observation, np.size(action))
        action = parse_vector(action, (self.spec.action_size,))
        if not np.isfinite(action).all():
            raise DataError(f"action must be finite, got {action}")
        self._record_observation(self.spec, observation, failure)
        self._actions.append(action)

    def end(self, observation: Observation, failure: bool | None = None, success: bool | None = None) -> int:
        """Record the final `observation`, store the episode with its task `success`, and return its index.

        The episode is unlabelled if `failure` was never given. Otherwise a step without it has the previous label.
        """
        if not (self.spec and self._actions):
            raise DataError("step() must be called before end(), got an episode with 0 steps")
        self._record_observation(self.spec, observation, failure)
        return self._store_episode(self.spec, success)

    def discard(self) -> None:
        """Discard the episode in progress."""
        self._observations: list[dict] = []
        self._actions: list[np.ndarray] = []
        self._failures: list[bool] = []
        self._is_labelled = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.spec and len(self._observations) > 1:
            self._store_episode(self.spec, success=False)
        if store := ImportedEpisodeStore.find_in(self.run_dir):
            store.write_summary()

    def _store_episode(self, spec: RobotSpec, success: bool | None) -> int:
        observations = {key: np.stack([step[key] for step in self._observations]) for key in spec.shapes}
        actions, failure = np.stack(self._actions[: len(self._failures) - 1]), np.array(self._failures)
        episode = Episode(observations, actions, failure, self._is_labelled, success)
        (index,) = append_episodes(self.run_dir, [episode], spec, declaration=self.declaration, has_pending_kinds=True)
        self.discard()
        return index

    def _record_observation(self, spec: RobotSpec, observation: Observation, failure: bool | None) -> None:
        arrays, has_nonfinite_frame = parse_observation(observation, spec)
        if has_nonfinite_frame or not np.isfinite(arrays["proprio"]).all():
            actual = "a non-finite frame" if has_nonfinite_frame else f"proprio {arrays['proprio']}"
            raise DataError(f"observation must be finite, got {actual}")
        # The copy is necessary because a camera driver may reuse its buffer.
        frames = {key: downscale_frames(arrays[key][None], spec.longest_side)[0].copy() for key in spec.cameras}
        self._observations.append(arrays | frames)
        self._failures.append(self._failures[-1:] == [True] if failure is None else bool(failure))
        self._is_labelled |= failure is not None

    def _infer_spec(self, observation: Observation, action_size: int) -> RobotSpec:
        shapes = {key: np.shape(value) for key, value in observation.items()}
        rgb_keys = [key for key, shape in shapes.items() if shape[2:] == (3,)]
        image_keys = [key for key in shapes if is_one_channel_image(shapes[key], np.asarray(observation[key]).dtype)]
        one_channel_keys = [key for key in image_keys if key not in RESERVED_NAMES]
        if self._existing_spec and self._existing_spec.cameras.keys() <= shapes.keys():
            one_channel_keys = self._existing_spec.one_channel_cameras
        cameras = {key: list(shape[:2]) for key, shape in shapes.items() if key in rgb_keys + one_channel_keys}
        if not cameras:
            raise DataError(
                "observation must have an image of shape (H, W, 3), or a uint8, uint16 or float image of shape "
                f"(H, W, 1) or (H, W) with H and W at least {MIN_IMAGE_SIDE}, got {shapes}"
            )
        validate_spec_fields(cameras, action_size, [], [])
        spec = RobotSpec(
            cameras=cameras,
            proprio_size=int(np.prod(shapes.get("proprio", 0))),
            action_low=[np.nan] * action_size,  # the store derives the bounds from the recorded actions
            action_high=[np.nan] * action_size,
            binary_actions=[],
            longest_side=self._existing_spec.longest_side if self._existing_spec else DEFAULT_LONGEST_SIDE,
            one_channel_cameras=one_channel_keys,
        )
        return apply_declaration(spec, self.declaration)
