"""Load a policy from a `DiffusionPolicy` directory, a LeRobot checkpoint or user-defined Python code."""

import inspect
import json
import pkgutil
import sys
from collections.abc import Callable
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from policies.diffusion import PRETRAINED_DIRECTORY, DiffusionPolicy
from policies.lerobot import load_lerobot_policy

DEFAULT_ATTRIBUTE_NAMES = ("policy", "make_policy", "Policy", "act")  # looked up in a policy file, in this order


class FunctionPolicy:
    """Adapt `act`, a callable from observation to action, to the policy interface."""

    def __init__(self, act: Callable) -> None:
        self.act = act

    def reset(self) -> None:
        """Call `act.reset()` if it exists."""
        getattr(self.act, "reset", lambda: None)()


def is_lerobot_checkpoint(directory: Path) -> bool:
    """Return whether `directory` or its `pretrained_model/` has a LeRobot policy's configuration."""
    paths = (directory / "pretrained_model" / "config.json", directory / "config.json")
    return any(path.is_file() and "type" in json.loads(path.read_text("utf-8")) for path in paths)


def resolve_policy_path(source: str) -> Path:
    """Return the directory or file that defines the policy `source`. See `load_policy` for the accepted strings."""
    prefix, _, name = source.rpartition(":")
    if prefix == "pretrained":
        return PRETRAINED_DIRECTORY / name
    for path in (Path(text).expanduser() for text in (source, prefix) if text):
        if path.exists() and (path.suffix == ".py" or str(path) != prefix or is_lerobot_checkpoint(path)):
            return path / "pretrained_model" if (path / "pretrained_model").is_dir() else path
    if prefix and all(part.isidentifier() for part in prefix.split(".")):
        try:
            spec = find_spec(prefix)
        except ModuleNotFoundError:
            spec = None
        if spec and spec.origin:
            return Path(spec.origin)
    raise ValueError(f"policy must be an existing directory, file.py, file.py:name or module:name, got {source!r}")


def load_policy(source: Any) -> Any:
    """Return an object with `reset()` and `act(observation)`.

    Args:
        source: A checkpoint directory, `pretrained:<task>`, `file.py`, `file.py:name`, `module:name`, or an object
            that `convert_to_policy` accepts. A Python file or module is executed; a directory runs no code.
            `directory:instruction` gives a LeRobot policy its language instruction.
    """
    if not isinstance(source, str | Path):
        return convert_to_policy(source)
    path, (prefix, _, name) = resolve_policy_path(str(source)), str(source).rpartition(":")
    if is_lerobot_checkpoint(path):
        return load_lerobot_policy(path, task=None if Path(source).expanduser().exists() else name)
    if path.is_dir() or prefix == "pretrained":
        return DiffusionPolicy.load(path)
    if path.suffix != ".py":
        raise ValueError(
            f"policy must be a directory or a Python file, got {path}: load other checkpoint formats in a Python file"
        )
    module = (
        import_python_file(path)
        if str(source).endswith(".py") or prefix.endswith(".py")
        else pkgutil.resolve_name(prefix)
    )
    names = DEFAULT_ATTRIBUTE_NAMES if str(source).endswith(".py") else (name,)
    attribute_name = next((name for name in names if hasattr(module, name)), None)
    if attribute_name is None:
        raise ValueError(f"{path} must define {' or '.join(names)}")
    return convert_to_policy(
        module if attribute_name == "act" and hasattr(module, "reset") else getattr(module, attribute_name)
    )


def import_python_file(path: Path) -> Any:
    """Execute the Python file `path` and return it as a module. Its directory is appended to `sys.path`."""
    spec = spec_from_file_location(f"user_policy_{path.stem}", path)
    assert spec and spec.loader
    sys.path.append(str(path.resolve().parent))  # lets the file import sibling modules
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def convert_to_policy(candidate: Any) -> Any:
    """Return `candidate` as an object with `reset()` and `act(observation)`.

    `candidate` is a policy, a zero-argument class or factory function, or a callable from observation to action.
    """
    if hasattr(candidate, "act") and not inspect.isclass(candidate):
        return candidate if hasattr(candidate, "reset") else FunctionPolicy(candidate.act)
    if not callable(candidate):
        raise ValueError(f"policy must be callable or have act(observation), got {candidate!r}")
    try:
        inspect.signature(candidate).bind()
    except TypeError as error:
        if inspect.isclass(candidate):
            raise ValueError(
                f"policy class must have no required arguments, got {candidate.__name__}: specify a factory function"
            ) from error
        return FunctionPolicy(candidate)
    return (
        convert_to_policy(candidate())
        if inspect.isroutine(candidate) or inspect.isclass(candidate)
        else FunctionPolicy(candidate)
    )
