"""Compose conf/ with the command line's overrides."""

import sys
from collections.abc import Iterable, Iterator
from copy import deepcopy
from difflib import get_close_matches
from functools import cache
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from pipelines.errors import UsageError

CONFIG_DIRECTORY = Path(__file__).resolve().parents[2] / "conf"
# The values of these keys are paths, which Hydra's override grammar would misread.
PATH_KEYS = {
    **{key: key for key in ("run_dir", "source", "labels", "export.path", "backbone.name")},
    **{key: key for key in ("serve.upstream", "serve.log")},
    "policy": "external_inputs.policy",
    "filter": "external_inputs.filter",
}


def suggest_name(name: str, valid_names: Iterable[str], listing_command: str) -> str:
    """Return a hint with the nearest of `valid_names` to `name`, or else with the command that lists them."""
    matches = get_close_matches(name, list(valid_names), n=1)
    return f"did you mean {matches[0]}?" if matches else f"`latentcbf {listing_command}` lists them"


def list_dotted_keys(node: DictConfig, prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every section and value under `node`."""
    for key, value in node.items_ex(resolve=False):
        yield f"{prefix}{key!s}"
        if isinstance(value, DictConfig):
            yield from list_dotted_keys(value, f"{prefix}{key!s}.")


@cache
def compose_groups(group_overrides: tuple[str, ...]) -> DictConfig:
    """Return the defaults of the selected config groups. The result is cached, so the caller must copy it."""
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        return compose("config", [*group_overrides])


def apply_value_overrides(settings: DictConfig, value_overrides: list[str]) -> None:
    """Apply Hydra's `value_overrides` in place. Its public `compose` would read and merge every file again."""
    overrides = OverridesParser.create().parse_overrides(value_overrides)
    ConfigLoaderImpl.validate_sweep_overrides_legal(overrides, RunMode.RUN, from_shell=False)
    ConfigLoaderImpl._apply_overrides_to_config(overrides, settings)


def register_task_file(path: Path) -> str:
    """Register a user's YAML file as a task over the defaults of `own`, and return the override that selects it."""
    try:
        node = OmegaConf.merge({"defaults": ["own", "_self_"], "task": {"name": path.stem}}, OmegaConf.load(path))
    except (YAMLError, OmegaConfBaseException, ValueError) as error:
        raise UsageError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    ConfigStore.instance().store("file", node, group="task", package="_global_")
    compose_groups.cache_clear()  # `task=file` has a new meaning
    sys.path.append(str(path.resolve().parent))  # for the modules that the file names
    return "task=file"


def is_filter_mode(value: str) -> bool:
    """Return whether `filter=value` names a mode, and not a filter. Raises `UsageError` if it names neither."""
    from latentcbf.control.modes import MODES  # imports torch

    if value not in MODES and ":" not in value and not Path(value).expanduser().is_dir():
        raise UsageError(f"filter must be a filter's directory or one of [{', '.join(MODES)}], got {value!r}")
    return value in MODES


def compose_config(overrides: list[str]) -> DictConfig:
    """Return the settings for the `key=value` `overrides`. Raises `UsageError` for an unknown key or option."""
    groups = {group.name: sorted(file.stem for file in group.glob("*.yaml")) for group in CONFIG_DIRECTORY.iterdir()}
    group_overrides, value_overrides, paths = list[str](), list[str](), {}
    for override in overrides:
        key, separator, value = override.partition("=")
        if not separator:
            raise UsageError(f"an argument must have the form key=value, got {override!r}")
        if key == "filter" and is_filter_mode(value):
            value_overrides.append(f"filter.mode={value}")
        elif key in PATH_KEYS:
            paths[PATH_KEYS[key]] = value.replace("${", "\\${")
        elif key == "task" and value.endswith((".yaml", ".yml")):
            group_overrides.append(register_task_file(Path(value).expanduser()))
        elif value in groups.get(key.lstrip("+"), ()):
            group_overrides.append(override)
        elif groups.get(key):
            alternative = "a .yaml file or " if key == "task" else ""
            raise UsageError(f"{key} must be {alternative}one of [{', '.join(groups[key])}], got {value!r}")
        else:
            value_overrides.append(f"++{override}" if key.startswith("task.arguments.") else override)
    try:
        settings = deepcopy(compose_groups(tuple(group_overrides)))
        valid_keys = [*list_dotted_keys(settings), "size"]
        for key in (override.partition("=")[0] for override in value_overrides):
            if key not in valid_keys and not key.startswith("+"):
                raise UsageError(f"unknown key {key!r}; {suggest_name(key, valid_keys, 'config')}")
        apply_value_overrides(settings, value_overrides)
        for key, value in paths.items():
            OmegaConf.update(settings, key, value)
        OmegaConf.to_container(settings, resolve=True)
    except (HydraException, OmegaConfBaseException) as error:
        raise UsageError(f"cannot apply {' '.join(value_overrides)}: {str(error).splitlines()[0]}") from error
    return settings


def format_config(settings: DictConfig) -> str:
    """Return `settings` as YAML, with interpolations resolved."""
    return OmegaConf.to_yaml(settings, resolve=True)
