"""The settings of the labelling page, and of how a dataset's labels are read."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field


@dataclass(frozen=True)
class LabelConfig:
    """The `label.*` keys."""

    port: Annotated[int, Field(ge=0, le=65535)]  # 0 selects a free port
    browser: bool
    success: str | bool | None  # the key of the success flag; None detects it, and False ignores it
    recovery: bool | None  # whether frames that are labelled safe after a failure train as safe; None infers it
