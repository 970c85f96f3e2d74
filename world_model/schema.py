"""Convert configuration dataclasses to and from JSON values. This module does not import torch."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from pydantic import Field, TypeAdapter

ConfigType = TypeVar("ConfigType")

_get_adapter: Callable[[Any], TypeAdapter] = cache(TypeAdapter)


def stored_as(key: str) -> Any:
    """Return an annotation that makes a dataclass field read and write `key` in files and settings."""
    return Field(alias=key)


def omit_if_unset() -> Any:
    """Return an annotation that keeps a dataclass field out of files and cache keys while it is None."""
    return Field(exclude_if=lambda value: value is None)


def serialize_config(config: Any) -> Any:
    """Return the dataclass `config` as nested dicts, with the stored key of each field."""
    return _get_adapter(type(config)).dump_python(config, by_alias=True, warnings=False)


def deserialize_config(config_type: type[ConfigType], content: Any) -> ConfigType:
    """Validate `content` as `config_type`. A field is read from its stored key, or else from its name."""
    return _get_adapter(config_type).validate_python(content, by_name=True)
