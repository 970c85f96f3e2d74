"""The settings of training and calibration. Each class is one section of the command line's keys."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt

from world_model.dynamics.config import DynamicsConfig
from world_model.encoder.model import EncoderConfig
from world_model.schema import omit_if_unset, stored_as

Probability = Annotated[float, Field(gt=0, lt=1)]
Discount = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class OptimizationConfig:
    """The updates of one network. The learning rate has a linear warm-up, and then decays linearly to 0."""

    steps: PositiveInt
    batch_size: PositiveInt  # over all ranks
    learning_rate: PositiveFloat

    def scale_steps(self, fraction: float) -> Self:
        """Return these settings with `fraction` of the updates, and at least one."""
        return replace(self, steps=max(round(fraction * self.steps), 1))


@dataclass(frozen=True)
class EncoderTrainingConfig:
    """The `vision.*` keys. One sample of a batch is a window of five frames."""

    network: EncoderConfig
    fit: OptimizationConfig


@dataclass(frozen=True)
class DynamicsTrainingConfig:
    """The `world_model.*` keys."""

    network: DynamicsConfig
    fit: OptimizationConfig


@dataclass(frozen=True)
class MarginLossConfig:
    """The weights of the margin's loss. `latentcbf.training.margin` defines the symbols."""

    zero_sum: float  # λ_zs
    penalty: float  # λ_gp
    slope: float  # β
    sign: float  # λ_sign
    offset: float  # δ
    hazard_offset: float  # δ_h


@dataclass(frozen=True)
class MarginTrainingConfig:
    """The `margin.*` keys."""

    width: PositiveInt
    gradient_penalty: bool  # false is the NoGP baseline
    loss: MarginLossConfig
    fit: OptimizationConfig


@dataclass(frozen=True)
class ReachabilityConfig:
    """The critic's targets. `failure_penalty` and `boundary_scale` are fractions of the median safe margin."""

    discount: Discount | None  # γ; None derives it from the data, as for the horizon
    horizon: PositiveInt | None
    nominal_fraction: Annotated[float, Field(ge=0, le=1)]  # of the rollouts; 0 is the NoMix baseline
    next_action: Literal["actor", "policy"]  # a′ from the fallback, or from the policy that made the rollout
    disturbance: float  # process noise, in the model's standard deviations
    failure_penalty: float
    boundary_scale: float  # the critic is fitted most closely for values within this distance of zero
    logit_penalty: float  # keeps the fallback's logits from saturating


@dataclass(frozen=True)
class CriticTrainingConfig:
    """The `critic.*` keys."""

    width: PositiveInt
    depth: PositiveInt
    reachability: ReachabilityConfig
    fit: OptimizationConfig
    action_input: Annotated[bool | None, omit_if_unset()] = None  # true trains the published Q(z, a)


@dataclass(frozen=True)
class NominalValueTrainingConfig:
    """The `nominal_value.*` keys."""

    width: PositiveInt
    discount: Discount | None  # None derives it from the data
    horizon: PositiveInt  # imagined steps before a training state
    fit: OptimizationConfig


@dataclass(frozen=True)
class RegressionConfig:
    """The keys of a small network that is fitted by regression."""

    width: PositiveInt
    fit: OptimizationConfig


@dataclass(frozen=True)
class OodAvoidanceConfig:
    """The `familiarity.*` keys: whether the critic treats out-of-distribution states as unsafe."""

    enabled: bool
    risk: Probability  # the fraction of held-out states that count as out of distribution


@dataclass(frozen=True)
class CalibrationConfig:
    """The `calibrate.*` keys."""

    risk: Probability  # the highest acceptable failure rate
    lead_time_steps: Annotated[PositiveInt | None, stored_as("lead")]  # for which Q holds an action; None selects it
    check: bool  # stop on an uninformative network, and exit non-zero if the filter is not deployable
    episodes: PositiveInt  # that measure the selected setting; the search before them takes about three times as many


@dataclass(frozen=True)
class ImprovementConfig:
    """The `improve.*` keys."""

    objective: Literal["lagrangian", "lyapunov", "shaping"]
    residual: bool | None  # None is true only if the command line gives policy=
    rounds: PositiveInt | None  # None depends on whether a residual is learned
    episodes: PositiveInt  # in each round, before the updates of `fit`
    width: PositiveInt
    fit: OptimizationConfig
    baselines: list[Literal["ppo", "sac"]]
    baseline_steps: PositiveInt | None  # None is the learner's own count of real steps
