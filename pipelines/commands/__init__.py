"""The table of commands, for help and for dispatch. A command's module is imported only when it runs."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pipelines.distributed.fork_server import get_process_context
from pipelines.errors import UsageError

if TYPE_CHECKING:
    from pipelines.commands.invocation import Invocation

Handler = Callable[["Invocation"], None]


def _load_run() -> Handler:
    from pipelines.commands.run import run_command

    return run_command


def _load_demo() -> Handler:
    from pipelines.commands.demo import run_demo

    return run_demo


def _load_import() -> Handler:
    from pipelines.commands.import_dataset import import_dataset

    return import_dataset


def _load_label() -> Handler:
    from pipelines.commands.label.main import serve_labelling_page

    return serve_labelling_page


def _load_sweep() -> Handler:
    from pipelines.commands.sweep import run_sweep

    return run_sweep


def _load_reproduce() -> Handler:
    from pipelines.commands.reproduce.main import reproduce_results

    return reproduce_results


def _load_adapt() -> Handler:
    from pipelines.commands.adapt import adapt_filter

    return adapt_filter


def _load_improve() -> Handler:
    from pipelines.commands.improve.main import improve_policy

    return improve_policy


def _load_audit() -> Handler:
    from pipelines.commands.audit import audit_filter

    return audit_filter


def _load_export() -> Handler:
    from pipelines.commands.export import export_filter

    return export_filter


def _load_serve() -> Handler:
    from pipelines.commands.serve import serve_filter

    return serve_filter


def _load_bench() -> Handler:
    from pipelines.commands.bench.main import benchmark_filter

    return benchmark_filter


class Command(NamedTuple):
    """By default a command updates the stages that name it. `config` has no handler: it prints the settings."""

    description: str
    load_handler: Callable[[], Handler] | None = _load_run
    reads_saved_overrides: bool = True  # those of the run directory


COMMANDS = {
    "demo": Command("filter the pretrained policy and write the report", _load_demo, False),
    "run": Command("run every stage that is missing or out of date"),
    "import": Command("add a dataset (source=PATH) or labels (labels=FILE.csv) to run_dir", _load_import),
    "label": Command("mark failures in imported episodes, in a browser", _load_label),
    "collect-demos": Command("record scripted demonstrations"),
    "train-policy": Command("train the diffusion policy on them"),
    "collect-rollouts": Command("record exploration episodes and rollouts of the policy"),
    "train-world-model": Command("train the observation encoder, then the latent dynamics"),
    "train-margin": Command("learn the failure margin from the labels"),
    "train-critic": Command("learn the avoid value, the fallback policy and the nominal value"),
    "calibrate": Command("select the thresholds and write filter/"),
    "evaluate": Command("compare the filters in closed loop"),
    "report": Command("write report/index.html and report/report.json"),
    "sweep": Command("run once for each of sweep.seeds, in parallel", _load_sweep, False),
    "reproduce": Command("run, then write the paper's tables and figures beside the published values", _load_reproduce),
    "adapt": Command("fine-tune a filter on new episodes, after a distribution shift", _load_adapt),
    "improve": Command("learn a better policy under the filter, by safe reinforcement learning", _load_improve),
    "audit": Command("run a filter on recorded episodes, with no simulator", _load_audit),
    "export": Command("write the whole filter step as ONNX", _load_export),
    "serve": Command("filter the action chunks between an openpi policy server and its clients", _load_serve),
    "bench": Command("time the filter beside a baseline", _load_bench),
    "config": Command("print every key and its value", None),
}


def get_implied_overrides(command: str, overrides: list[str]) -> list[str]:
    """Return the defaults that depend on `command`. Imported episodes and a user's simulator imply `task=own`."""
    values = dict(override.partition("=")[::2] for override in overrides)
    if command == "demo":
        return ["evaluate.episodes=40"]
    has_imported_episodes = Path(values.get("run_dir", ""), "episodes", "imported").expanduser().is_dir()
    is_own_task = has_imported_episodes or command in ("import", "label") or "task.env" in values
    is_own_task |= command == "run" and "source" in values
    is_own_task |= command == "adapt" and {"source", "policy"} <= values.keys()  # the default simulator does not apply
    return ["task=own"] if is_own_task and "task" not in values else []


def execute_command(name: str, overrides: list[str]) -> None:
    """Run the command `name` with the `key=value` `overrides`. Raises `UsageError` for an error in the user's input."""
    from pipelines.config.loader import compose_config, format_config, suggest_name
    from pipelines.config.saved_overrides import load_overrides, merge_overrides

    if name not in COMMANDS:
        raise UsageError(f"unknown command {name!r}; {suggest_name(name, COMMANDS, '--help')}")
    command, given = COMMANDS[name], [override for override in overrides if not override.startswith("~")]
    settings = compose_config(effective := [*get_implied_overrides(name, given), *given])
    saved = load_overrides(Path(settings.run_dir).expanduser()) if command.reads_saved_overrides else []
    merged = merge_overrides(saved, overrides)
    if remembered := [override for override in merged if override not in given]:
        print(f"# Remembered by {settings.run_dir} (~key removes one): {shlex.join(remembered)}", flush=True)
        merged += [] if any(override.startswith("run_dir=") for override in merged) else [f"run_dir={settings.run_dir}"]
        settings = compose_config(effective := [*get_implied_overrides(name, merged), *merged])
    if command.load_handler is None:
        print(format_config(settings), end="")
        return
    if name == "demo" and settings.workers != 1 and os.environ.get("OMP_NUM_THREADS") != "1":
        get_process_context()  # the workers' server imports the libraries while this process does
    from pipelines.commands.invocation import run_handler

    run_handler(command.load_handler(), name, settings, given, effective)
