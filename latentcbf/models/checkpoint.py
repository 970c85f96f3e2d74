"""The content of a `filter/` directory: the networks, their thresholds and their settings."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from latentcbf.config import FilterConfig, LookaheadConfig, Thresholds, override_settings
from latentcbf.models.safety_model import DIRECTORY_BY_KIND, SafetyModel
from world_model.errors import ArtifactError
from world_model.schema import deserialize_config
from world_model.serialization import check_inputs, get_fingerprints, open_header, write_header
from world_model.spec import RobotSpec

PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "pretrained"


def resolve_filter_directory(source: str | Path) -> Path:
    """Return the directory for `source`, which is a path or `pretrained:<task>`."""
    scheme, _, name = str(source).partition(":")
    if scheme != "pretrained":
        return Path(source).expanduser()
    if not (PRETRAINED_DIRECTORY / name / "config.json").exists():
        names = ", ".join(sorted(path.name for path in PRETRAINED_DIRECTORY.iterdir()))
        raise ArtifactError(f"a pretrained filter must be one of [{names}], got {name!r}")
    return PRETRAINED_DIRECTORY / name


@dataclass(frozen=True)
class FilterCheckpoint:
    """Everything that a robot needs to run a filter."""

    safety_model: SafetyModel
    thresholds: Thresholds
    config: FilterConfig
    lookahead: LookaheadConfig

    @property
    def spec(self) -> RobotSpec:
        """The robot that the networks were trained for."""
        return self.safety_model.world_model.spec

    def select_risk(self, risk: float | None) -> Self:
        """Return this filter with ε read from its calibration curve at `risk`, or unchanged if `risk` is None."""
        return self if risk is None else replace(self, thresholds=self.thresholds.select_risk(risk))

    def override_keys(self, settings: dict[str, Any]) -> Self:
        """Return this filter with `settings`, by their public keys."""
        config, lookahead = override_settings(self.config, self.lookahead, settings)
        return replace(self, config=config, lookahead=lookahead)

    def save(self, directory: Path) -> None:
        """Write the filter to `directory`, in the current format."""
        self.safety_model.save(directory)
        settings = {"thresholds": self.thresholds, "filter": self.config, "lookahead": self.lookahead}
        write_header(directory, "filter", inputs=get_fingerprints(self.safety_model.networks.values()), **settings)

    @classmethod
    def load(cls, source: str | Path) -> Self:
        """Load a filter of any released format from a directory or from `pretrained:<task>`."""
        directory = resolve_filter_directory(source)
        with open_header(directory, "filter") as header:
            names = [DIRECTORY_BY_KIND[kind] for kind in header["inputs"]]
            safety_model = SafetyModel.load({name: directory / name for name in names})
            check_inputs(directory, header, safety_model.networks.values())
            return cls(
                safety_model,
                deserialize_config(Thresholds, header["thresholds"]),
                deserialize_config(FilterConfig, header["filter"]),
                deserialize_config(LookaheadConfig, header["lookahead"]),
            )
