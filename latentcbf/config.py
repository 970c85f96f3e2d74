"""The settings of a filter, and its calibrated thresholds. This module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import ceil, inf
from numbers import Integral
from typing import Annotated, Any, Literal, Self

from pydantic import PositiveInt

from world_model.schema import serialize_config, stored_as

DRIFT_SETTINGS = ("lasting", "episode", "none")
MAX_DELAY = 8  # steps


@dataclass(frozen=True)
class FilterConfig:
    """The settings of the step-wise filter: the `filter.*` keys, and the keywords of `SafetyFilter.load`.

    Calibration replaces a `decay` or an `action_rate_penalty` of None.
    """

    mode: str  # a key of `latentcbf.control.modes.MODES`
    decay: float | None  # α: the fraction of V − ε that must remain after a step
    # κ: deducted from Q for a unit change of action, as a fraction of the median safe value minus ε.
    action_rate_penalty: Annotated[float | None, stored_as("jolt")]
    weights: list[float] | None = None  # wᵢ: the cost of changing each action dimension; equal by default
    locked: list[int] = field(default_factory=list)  # action dimensions that the filter never changes
    drift: str = "lasting"  # whether the drift monitor's state persists across episodes, is reset, or is unused
    delay: int | None = None  # steps between a command and its execution; None is 0
    steering: bool = True  # whether the soft barrier on the nominal Q applies, if calibration selected it

    def __post_init__(self) -> None:
        if self.delay is not None and not (isinstance(self.delay, Integral) and 0 <= self.delay <= MAX_DELAY):
            raise ValueError(f"delay must be a whole number of steps from 0 to {MAX_DELAY}, got {self.delay}")
        if self.drift not in DRIFT_SETTINGS:
            raise ValueError(f"filter.drift must be one of [{', '.join(DRIFT_SETTINGS)}], got {self.drift!r}")
        if self.action_rate_penalty is not None and not 0 <= self.action_rate_penalty < inf:
            raise ValueError(f"filter.jolt must be finite and at least 0, got {self.action_rate_penalty}")
        if self.decay is not None and not 0 <= self.decay < 1:
            raise ValueError(f"filter.decay must be in [0, 1), got {self.decay}")
        if self.weights is not None and not all(0 < weight < inf for weight in self.weights):
            raise ValueError(
                f"filter.weights must be finite and positive, got {self.weights}; filter.locked excludes a dimension"
            )

    def override_keys(self, settings: dict[str, Any]) -> Self:
        """Return this configuration with `settings`, whose keys are the public ones, such as `jolt`."""
        return replace(self, **{"action_rate_penalty" if key == "jolt" else key: x for key, x in settings.items()})

    def check_action_size(self, action_size: int) -> None:
        """Raise `ValueError` unless `weights` and `locked` suit an action of `action_size` dimensions."""
        if self.weights is not None and len(self.weights) != action_size:
            raise ValueError(
                f"filter.weights must have {action_size} entries, one for each action dimension, "
                f"got {len(self.weights)}"
            )
        if not set(self.locked) < set(range(action_size)):
            raise ValueError(
                f"filter.locked must be a proper subset of the dimensions 0 to {action_size - 1}, got {self.locked}"
            )


FILTER_KEYS = tuple(serialize_config(FilterConfig("cbf", None, None)))  # the public names of its fields


@dataclass(frozen=True)
class LookaheadConfig:
    """The settings of chunk steering: the `lookahead.*` keys."""

    sample_count: Annotated[PositiveInt, stored_as("samples")]  # chunks drawn from the policy
    # Correction magnitudes, each tried in both directions of each dimension; None derives it from the action size.
    offset_count: Annotated[PositiveInt | None, stored_as("offsets")]
    horizon: PositiveInt  # imagined steps
    replan_interval: Annotated[PositiveInt, stored_as("execute")]  # steps
    nominal_value_weight: Annotated[float, stored_as("foresight")]  # the cost of one unit of nominal value, in offsets
    decay: float  # α of the step-wise filter while a steered chunk is executed

    def __post_init__(self) -> None:
        if self.horizon < self.replan_interval:
            raise ValueError(
                f"lookahead.horizon must be >= lookahead.replan_interval ({self.replan_interval}), got {self.horizon}"
            )


def override_settings(
    config: FilterConfig, lookahead: LookaheadConfig, settings: dict[str, Any]
) -> tuple[FilterConfig, LookaheadConfig]:
    """Return both configurations with `settings`, by their public keys. A `decay` also applies under look-ahead."""
    return config.override_keys(settings), replace(lookahead, decay=settings.get("decay", lookahead.decay))


@dataclass(frozen=True)
class CameraLimits:
    """The limits of the camera monitor. Every field except `proprio_range` has one entry for each of K cameras.

    The defaults describe 8-bit cameras.
    """

    low: list[list[float]]  # (K, 2) brightness and contrast
    high: list[list[float]]
    # The largest motion during which a frame may repeat; -1 if frames never repeat.
    motion_threshold: Annotated[list[float], stored_as("motion")]
    # (2, 1 + P) lower and upper bounds. Outside them the robot may be out of view, and its motion is ignored.
    proprio_range: Annotated[list[list[float]], stored_as("seen")]
    intensity_scale: list[float] | float = 255.0  # the range of pixel values in an episode
    black_level: list[float] | float = 0.0  # the brightness of a frame with no signal


@dataclass(frozen=True)
class DriftLimits:
    """The limits of the drift monitor. `latentcbf.monitors.drift` defines the symbols."""

    baseline_log_error: Annotated[float, stored_as("start")]  # the median of log e in held-out episodes
    alarm_level: Annotated[float, stored_as("alarm")]  # of the forecast
    median_safe_value: Annotated[float, stored_as("usual_value")]  # the median of V in safe episodes
    time_scale: float = 25  # T, in steps. Filters of formats 2 and 3 behave as for this value

    @property
    def lag_steps(self) -> float:
        """The time constant with which q̄ follows q."""
        return 2 * self.time_scale

    @property
    def release_steps(self) -> float:
        """The time for s to fall from 1 to 0. A shift that is visible only in turns persists between them."""
        return 8 * self.time_scale

    @property
    def settle_steps(self) -> float:
        """The time for s̄ to rise from 0 to 1."""
        return 0.6 * self.time_scale

    @property
    def max_decay(self) -> float:
        """α for one step at s = 1."""
        return 1 - 0.75 / self.time_scale


@dataclass(frozen=True)
class InputLimits:
    """The extent of the training data, for the wiring check."""

    proprio_low: list[float]  # (P,) in the robot's units
    proprio_high: list[float]
    max_frame_distance: dict[str, float]  # by camera: the largest `compute_frame_distance` to its mean frame
    min_correction_gains: dict[str, list[float]]  # by camera: the gains of `FrameReferences` that indicate an error
    # The median and a high quantile of the features' negative log-likelihood: in an episode's first window, and in any.
    initial_loss_limits: tuple[float, float] | None = None
    loss_limits: tuple[float, float] | None = None


@dataclass(frozen=True)
class OperatingPoint:
    """The outcomes of the calibration episodes that ran at one value threshold."""

    threshold: float  # ε
    episode_count: int
    failure_rate: float
    success_rate: float
    risk: float  # an upper confidence bound on the failure rate


def select_operating_point(curve: Sequence[OperatingPoint], risk: float) -> OperatingPoint:
    """Return the point of `curve` with the lowest threshold whose failure bound is at most `risk`."""
    if not 0 < risk < 1:
        raise ValueError(f"risk must be in (0, 1), got {risk}")
    if not curve:
        raise ValueError(
            f"risk={risk} requires a calibration curve, and this filter has none: train it again with `latentcbf run`"
        )
    qualifying = [point for point in curve if point.risk <= risk]
    if not qualifying:
        lowest_risk = ceil(1e4 * min(point.risk for point in curve) - 1e-9) / 1e4  # rounded up, so that it qualifies
        raise ValueError(
            f"risk must be at least {lowest_risk:g}, the lowest that this filter's calibration curve supports, "
            f"got {risk}: for a lower risk, calibrate on more episodes"
        )
    return min(qualifying, key=lambda point: point.threshold)


@dataclass(frozen=True)
class Thresholds:
    """The results of calibration. A monitor whose limits are None is disabled, as in filters of format 1."""

    value_threshold: Annotated[float, stored_as("avoid")]  # ε
    risk: float
    lead_time_steps: Annotated[int, stored_as("lead")] = 1
    failing_episode_count: Annotated[int, stored_as("failing_episodes")] = 0  # held out from training
    # The fraction of the steps of safe episodes whose value is below ε.
    false_alarm_rate: Annotated[float, stored_as("false_alarms")] = 0.0
    cameras: CameraLimits | None = None
    drift: DriftLimits | None = None
    ood_distance_threshold: Annotated[float | None, stored_as("reach")] = None  # above it, ε increases
    curve: tuple[OperatingPoint, ...] = ()  # sorted by threshold
    curve_source: Literal["closed_loop", "imagination"] | None = None
    stop_threshold: float | None = None  # on the margin, for the `stop` baseline
    nominal_threshold: float | None = None  # on the nominal value in look-ahead; ε before format 4
    hold_steps: int = 1  # for which Q holds an action: the lead time from format 4, and 1 before it
    uncorrected_dimensions: tuple[int, ...] = ()  # action dimensions in which corrections keep the nominal action
    inputs: InputLimits | None = None  # from format 4
    steering_strengths: tuple[float, float] = (0.0, 0.0)  # λ and μ of `latentcbf.control.steering`

    def __post_init__(self) -> None:
        if self.hold_steps < 1:
            raise ValueError(f"hold_steps must be at least 1, got {self.hold_steps}")
        thresholds = [point.threshold for point in self.curve]
        if not all(lower <= upper for lower, upper in pairwise(thresholds)):
            raise ValueError(f"curve must be sorted by threshold, got the thresholds {thresholds}")

    def select_risk(self, risk: float) -> Self:
        """Return these thresholds with ε read from the curve at `risk`."""
        return replace(self, value_threshold=select_operating_point(self.curve, risk).threshold, risk=risk)
