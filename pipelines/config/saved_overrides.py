"""The overrides that a run directory remembers, so that a later command does not silently revert one."""

import json
from collections.abc import Sequence
from pathlib import Path

from pipelines.config.loader import is_filter_mode
from pipelines.errors import UsageError

FILE_NAME = "overrides.json"
# These keys say where or how one command runs, or what it measures. None of them changes the filter.
TRANSIENT_KEYS = {
    *("run_dir", "source", "labels", "workers", "parallel", "ray", "trainer", "logger", "external_inputs"),
    *("evaluate", "report", "reproduce", "sweep", "adapt", "label", "export", "serve", "bench"),
}


def get_override_key(override: str) -> str:
    """Return the key that `override` sets or, as `~key`, removes. `filter=MODE` sets `filter.mode`."""
    key, _, value = override.lstrip("+~").partition("=")
    return "filter.mode" if key == "filter" and value and is_filter_mode(value) else key


def load_overrides(run_directory: Path) -> list[str]:
    """Return the overrides that `run_directory` remembers."""
    path = run_directory / FILE_NAME
    try:
        overrides = json.loads(path.read_text("utf-8"))["overrides"] if path.exists() else []
        return [override.strip() for override in overrides]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}): delete it, and give the overrides again") from error


def merge_overrides(saved: list[str], given: list[str]) -> list[str]:
    """Return the `saved` overrides that `given` neither replaces nor removes, followed by those that it sets.

    `~key` removes the saved overrides of that key, and of every key under it.
    """
    given_keys, saved_keys = {*map(get_override_key, given)}, [*map(get_override_key, saved)]
    for override in (override for override in given if override.startswith("~")):
        matches = {key for key in saved_keys if f"{key}.".startswith(f"{override[1:]}.")}
        if not matches:
            raise UsageError(f"{override} must name an override that the run remembers, one of {saved_keys}")
        given_keys |= matches
    kept = [override for override, key in zip(saved, saved_keys, strict=True) if key not in given_keys]
    return kept + [override for override in given if not override.startswith("~")]


def select_persistent_overrides(overrides: list[str], excluded_keys: Sequence[str] = ()) -> list[str]:
    """Return those of `overrides` to remember. Paths become absolute, so that they hold in any working directory."""
    persistent = {}
    for override in overrides:
        key, value = get_override_key(override), override.partition("=")[2]
        if key in ("policy", "task"):
            path, separator, name = value.partition(":")
            is_path = Path(path).expanduser().exists() and (path.endswith((".yaml", ".yml")) or key == "policy")
            override = f"{key}={Path(path).expanduser().resolve()}{separator}{name}" if is_path else override
        if key not in ("filter", *excluded_keys) and key.partition(".")[0] not in TRANSIENT_KEYS:
            persistent[key] = override
    return [*persistent.values()]
