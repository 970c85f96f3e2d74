"""The schema of conf/, as frozen dataclasses. The sections of the method are in `latentcbf`."""

import pkgutil
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from omegaconf import DictConfig, OmegaConf
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    with_config,
)

from latentcbf.config import MAX_DELAY, FilterConfig, LookaheadConfig
from latentcbf.control.modes import MODES, check_mode
from latentcbf.data.spec_inference import RobotConfig
from latentcbf.integrations.openpi_config import ProxyConfig
from latentcbf.training.config import (
    CalibrationConfig,
    CriticTrainingConfig,
    DynamicsTrainingConfig,
    EncoderTrainingConfig,
    ImprovementConfig,
    MarginTrainingConfig,
    NominalValueTrainingConfig,
    OodAvoidanceConfig,
    OptimizationConfig,
    RegressionConfig,
)
from pipelines.config.label import LabelConfig
from pipelines.errors import UsageError
from policies import DiffusionConfig
from world_model.dynamics.model import PREDICTORS
from world_model.schema import deserialize_config, stored_as

FILTER_NAMES = ("none", "stop", *MODES, "lookahead")


def check_importable(path: str) -> str:
    """Return the dotted `path`. Raises `ValueError` unless it names an object that can be imported."""
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {path}: {error}") from error
    return path


ImportPath = Annotated[str, AfterValidator(check_importable)]


@dataclass(frozen=True)
class TaskConfig:
    """The simulator, and the scripted policies that collect episodes in it."""

    name: str
    env: str | None  # a Gymnasium id
    arguments: dict[str, Any]  # for gymnasium.make
    image_size: PositiveInt
    demonstrator: ImportPath | None
    exploration_policy: Annotated[ImportPath | None, stored_as("player")]
    ground_truth: ImportPath | None


@dataclass(frozen=True)
class ExternalInputs:
    """What the run loads instead of training it."""

    policy: str | None = None
    filter: str | None = None
    initial_filter: str | None = None  # whose networks `adapt` fine-tunes
    risk: float | None = None  # at which `filter` reads its calibration curve


@dataclass(frozen=True)
class CollectionConfig:
    """One source of simulated episodes."""

    episodes: PositiveInt
    episodes_per_seed: Annotated[PositiveInt, stored_as("per_scene")]  # that share an initial state
    max_episode_steps: Annotated[PositiveInt | None, stored_as("limit")]
    options: dict[str, Any]  # for the environment's reset


@dataclass(frozen=True)
class PolicyTrainingConfig:
    """The `policy.*` keys."""

    network: DiffusionConfig
    fit: OptimizationConfig


@dataclass(frozen=True)
class BackboneConfig:
    """A frozen DINOv2 network in front of the encoder. A `name` of None uses none."""

    name: str | None
    image_size: PositiveInt
    layers: PositiveInt
    channels: PositiveInt


@dataclass(frozen=True)
class AdaptationConfig:
    """The `adapt.*` keys."""

    episodes: Annotated[int, Field(ge=10)]  # fewer would leave none to hold out
    threshold_tuning_episodes: Annotated[NonNegativeInt, stored_as("rehearsals")]  # 0 keeps the filter's setting
    step_fraction: PositiveFloat  # of each network's updates


@dataclass(frozen=True)
class EvaluationConfig:
    """The `evaluate.*` keys."""

    episodes: PositiveInt
    seed: NonNegativeInt
    filters: list[str]
    scripted_policy: Annotated[ImportPath | None, stored_as("driver")]  # replaces the policy
    delay: Annotated[int, Field(ge=0, le=MAX_DELAY)] | None  # of the simulated robot; None is the filter's

    def __post_init__(self) -> None:
        if "none" not in self.filters or not set(self.filters) <= set(FILTER_NAMES):
            raise ValueError(
                f"evaluate.filters must include 'none' and contain only [{', '.join(FILTER_NAMES)}], got {self.filters}"
            )


@dataclass(frozen=True)
class ReportConfig:
    """The `report.*` keys."""

    videos: NonNegativeInt
    video_megabytes: NonNegativeFloat


@dataclass(frozen=True)
class Variant:
    """A run that `reproduce` compares with the main run."""

    title: str
    overrides: list[str]
    keep: tuple[str, ...] = ()  # stages that are read from the main run although their inputs differ
    extends: str | None = None  # a variant whose overrides apply first


@dataclass(frozen=True)
class PublishedClaim:
    """A published claim that one result is lower than another. Both are dotted paths into the results."""

    claim: str
    lower: str
    higher: str
    min_difference: Annotated[float, stored_as("by")]


@dataclass(frozen=True)
class ReproductionConfig:
    """The `reproduce.*` keys."""

    episodes: PositiveInt  # for each variant
    only: list[str] | None  # the variants to run; all by default
    title: str  # of the main run
    variants: dict[str, Variant]
    published: dict[str, str]
    effects: list[PublishedClaim]
    traces: dict[str, str]  # panel title → variant.filter
    trace_axes: dict[str, int]  # label → column of proprioception

    def __post_init__(self) -> None:
        if not set(self.only or ()) <= set(self.variants):
            raise ValueError(f"reproduce.only must contain only [{', '.join(self.variants)}], got {self.only}")

    def list_overrides(self, name: str) -> list[str]:
        """Return the overrides of the variant `name`, after those of the variants that it extends."""
        variant = self.variants[name]
        return [*(self.list_overrides(variant.extends) if variant.extends else ()), *variant.overrides]


@dataclass(frozen=True)
class LoggerConfig:
    """The `logger.*` keys."""

    wandb: bool
    project: str
    mode: str


@dataclass(frozen=True)
class ExportConfig:
    """The `export.*` keys."""

    batch_size: Annotated[PositiveInt, stored_as("robots")]
    path: str | None


@dataclass(frozen=True)
class BenchmarkConfig:
    """The `bench.*` keys."""

    episodes: PositiveInt
    candidates: PositiveInt  # that the baseline scores at each step
    memory_steps: PositiveInt


@dataclass(frozen=True)
class RayConfig:
    """The `ray.*` keys."""

    address: str | None


@dataclass(frozen=True)
class TrainerConfig:
    """The `trainer.*` keys."""

    devices: PositiveInt  # on each node
    num_nodes: PositiveInt
    accelerator: Literal["auto", "cpu", "cuda"]
    precision: Literal["auto", "full", "mixed"]

    @property
    def rank_count(self) -> int:
        """The number of processes that train together."""
        return self.devices * self.num_nodes


@dataclass(frozen=True)
class SweepConfig:
    """The `sweep.*` keys."""

    seeds: list[NonNegativeInt]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Config:
    """All settings. A section that is stored under another key has the name of its stage's output directory."""

    run_dir: str
    seed: NonNegativeInt
    workers: NonNegativeInt
    parallel: Literal["local", "ray"]
    ray: RayConfig
    trainer: TrainerConfig
    sweep: SweepConfig
    source: str | None
    labels: str | None
    external_inputs: ExternalInputs
    robot: RobotConfig
    task: TaskConfig
    demos: CollectionConfig
    exploration: Annotated[CollectionConfig, stored_as("play")]
    rollouts: CollectionConfig
    filtered: CollectionConfig
    policy: PolicyTrainingConfig
    backbone: BackboneConfig
    encoder: Annotated[EncoderTrainingConfig, stored_as("vision")]
    world_model: DynamicsTrainingConfig
    margin: MarginTrainingConfig
    outcomes: RegressionConfig
    critic: CriticTrainingConfig
    nominal_value: NominalValueTrainingConfig
    steering: RegressionConfig
    time_to_goal: Annotated[RegressionConfig, stored_as("progress")]
    ood_avoidance: Annotated[OodAvoidanceConfig, stored_as("familiarity")]
    ood_model: Annotated[RegressionConfig, stored_as("competence")]
    calibrate: CalibrationConfig
    filter: FilterConfig
    lookahead: LookaheadConfig
    evaluate: EvaluationConfig
    report: ReportConfig
    reproduce: ReproductionConfig
    adapt: AdaptationConfig
    improve: ImprovementConfig
    label: LabelConfig
    export: ExportConfig
    serve: ProxyConfig
    bench: BenchmarkConfig
    logger: LoggerConfig

    def __post_init__(self) -> None:
        check_mode(self.filter.mode)
        if (kind := self.world_model.network.kind) not in PREDICTORS:
            raise ValueError(f"world_model.network.kind must be one of [{', '.join(PREDICTORS)}], got {kind!r}")


def validate_config(settings: DictConfig) -> Config:
    """Convert the composed `settings`. Raises `UsageError` with the key, the requirement and the value received."""
    try:
        return deserialize_config(Config, OmegaConf.to_container(settings, resolve=True))
    except ValidationError as error:
        details = error.errors()[0]
        key, message = ".".join(map(str, details["loc"])), details["msg"].removeprefix("Value error, ")
        if message.startswith("Input should"):
            message = f"{key} must{message.removeprefix('Input should')}, got {details['input']!r}"
        raise UsageError(message if message.startswith(key) else f"{key}: {message}") from error
