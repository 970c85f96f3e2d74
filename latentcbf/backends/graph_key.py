"""Compute the key of a graph from everything that determines its trace: tensors, attributes and source code."""

import hashlib
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import BuiltinFunctionType, FunctionType

import numpy as np
import torch

PROJECT_DIRECTORY = Path(__file__).parents[2]
TRACED_SOURCES = (
    "latentcbf/backends/**/*.py",
    "latentcbf/control/**/*.py",
    "latentcbf/models/*.py",
    "latentcbf/monitors/*.py",
    "latentcbf/config.py",
    "latentcbf/decision.py",
    "world_model/**/*.py",
)
# The code of these packages is identified by `TRACED_SOURCES`, or by the package's version.
IDENTIFIED_PACKAGES = frozenset({"latentcbf", "world_model", "torch", "transformers", "types"})
PRIMITIVE_TYPES = (type(None), bool, int, float, str, slice, np.generic, torch.dtype, torch.device)


class UnidentifiedCodeError(TypeError):
    """An object holds code that no key identifies, such as a closure or a user's subclass."""


def compute_source_digest(directory: Path) -> str:
    """Return the SHA-256 of the `TRACED_SOURCES` in `directory`."""
    paths = sorted(path for pattern in TRACED_SOURCES for path in directory.glob(pattern))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()


SOURCE_DIGEST = compute_source_digest(PROJECT_DIRECTORY)  # on import, because the files can change while a process runs


def compute_graph_key(*content: object) -> str | None:
    """Return the SHA-256 of `content` and of the traced source, or None if `content` holds unidentified code.

    Tensors are hashed by value, so a network that was modified after loading has another key.
    """
    try:
        return hashlib.sha256(f"{SOURCE_DIGEST}{_describe(content)}".encode()).hexdigest()
    except (UnidentifiedCodeError, RecursionError):
        return None


def _describe(value: object) -> str:
    """Return a description of `value` that is the same in every process."""
    if isinstance(value, PRIMITIVE_TYPES):
        return repr(value)
    if isinstance(value, dict):
        return "{" + ",".join(f"{key!r}:{_describe(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple | set):
        return f"[{','.join(_describe(x) for x in (sorted(value) if isinstance(value, set) else value))}]"
    if isinstance(value, torch.Tensor | np.ndarray):
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        return f"{array.dtype.str}{array.shape}{hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()}"
    if isinstance(value, type | FunctionType | BuiltinFunctionType):
        package = (value.__module__ or "").partition(".")[0]
        if package not in IDENTIFIED_PACKAGES or "<" in value.__qualname__:
            raise UnidentifiedCodeError(value)
        return f"{value.__module__}.{value.__qualname__} {vars(sys.modules[package]).get('__version__')}"
    return _describe(type(value)) + _describe(_get_attributes(value))


def _get_attributes(value: object) -> dict[str, object]:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if not hasattr(value, "__dict__"):
        raise UnidentifiedCodeError(value)
    # A trace runs in evaluation mode. Most attributes of a module are empty dicts of hooks.
    attributes = ((name, x) for name, x in vars(value).items() if name not in ("training", "fingerprint"))
    return {name: x for name, x in attributes if not isinstance(x, dict) or x}
