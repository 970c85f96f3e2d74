"""The settings of the latent dynamics."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import PositiveInt

from world_model.schema import stored_as


@dataclass(frozen=True)
class DynamicsConfig:
    """The architecture of the predictor, and the windows that it is trained on."""

    hidden_size: Annotated[PositiveInt, stored_as("memory")]  # units of an RSSM's GRU
    width: PositiveInt
    context: PositiveInt  # observed steps in a training window
    horizon: PositiveInt | None  # open-loop steps after them; None derives it from the data
    failure_weight: float  # of the failure head's loss; only the estimate from logs uses that head
    kind: str = "rssm"  # a key of `PREDICTORS`
    history: int = 2  # previous steps that a transformer attends to
