"""What the user has declared about a robot's actions. An episode store keeps it, so that it is given once."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from latentcbf.errors import DataError
from world_model.spec import RobotSpec


@dataclass(frozen=True)
class ActionDeclaration:
    """The `robot.*` settings of the same names. A field that is None is not declared."""

    absolute: list[int] | bool | None = None
    binary: list[int] | None = None
    low: list[float] | None = None
    high: list[float] | None = None
    names: list[str] | None = None
    rate: float | None = None

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Return the declaration in `config`, a `RobotConfig`."""
        return cls(**{field.name: getattr(config, field.name) for field in fields(cls)})

    @classmethod
    def from_spec(cls, spec: RobotSpec) -> Self:
        """Return the declaration of the action kinds of `spec`."""
        return cls(spec.absolute_actions, spec.binary_actions)

    def serialize(self) -> dict[str, Any]:
        """Return the declared fields by name."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def merge(self, correction: Self) -> Self:
        """Return this declaration with the fields of `correction`, which also removes the kinds that it contradicts."""
        absolute, binary = self.absolute, self.binary
        if isinstance(absolute, list) and correction.binary:
            absolute = [dimension for dimension in absolute if dimension not in correction.binary]
        if binary and isinstance(correction.absolute, list):
            binary = [dimension for dimension in binary if dimension not in correction.absolute]
        return replace(replace(self, absolute=absolute, binary=binary), **correction.serialize())

    def validate(self, action_size: int) -> None:
        """Raise `DataError` unless every field is valid for `action_size` dimensions."""
        for setting, values in ("low", self.low), ("high", self.high), ("names", self.names):
            if values is not None and len(values) != action_size:
                raise DataError(f"robot.{setting} must have {action_size} values, one per dimension, got {values}")
        for setting, bound in ("low", self.low), ("high", self.high):
            if bound and not all(map(math.isfinite, bound)):
                raise DataError(f"robot.{setting} must be finite, got {bound}")
        if self.low and self.high and any(low > high for low, high in zip(self.low, self.high, strict=True)):
            raise DataError(f"robot.low must be <= robot.high ({self.high}), got {self.low}")
        if self.rate is not None and not 0 < self.rate < math.inf:
            raise DataError(f"robot.rate must be a positive number of steps per second, got {self.rate}")
        validate_dimensions(action_size, self.binary or [], self.absolute if isinstance(self.absolute, list) else [])


def validate_dimensions(action_size: int, binary: list[int], absolute: list[int]) -> None:
    """Raise `DataError` if `binary` and `absolute` overlap, or are outside the `action_size` dimensions."""
    if not {*binary, *absolute} <= set(range(action_size)) or set(binary) & set(absolute):
        raise DataError(
            f"robot.binary and robot.absolute must be disjoint lists of action dimensions in [0, {action_size - 1}], "
            f"got binary={binary} and absolute={absolute}"
        )
