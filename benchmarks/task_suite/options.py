"""Parse the command line of benchmarks/tasks.py."""

import argparse
from pathlib import Path

from task_suite.definitions import TASKS

RESERVED_OVERRIDES = {
    "run_dir": "--output-directory",
    "seed": "--seeds",
    "policy": "--policy",
    "evaluate.episodes": "--episodes",
    "evaluate.seed": "--evaluation-seed",
}


def parse_options(argv, description):
    """Return the validated options in `argv`. `description` starts the help text."""
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Any key=value argument is passed to every latentcbf command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_option = parser.add_argument
    add_option("tasks", nargs="*", metavar="TASK[:SEED]", help=f"default: all of {', '.join(TASKS)}")
    add_option("--seeds", nargs="+", default=[], metavar="[TASK:]SEED", help="training seeds (default: 0)")
    add_option("--episodes", type=int, default=200, help="evaluation episodes (default: 200)")
    add_option("--evaluation-seed", type=int, default=0, help="selects the evaluation episodes (default: 0)")
    add_option("--output-directory", type=Path, default=Path("runs/tasks"), help="default: runs/tasks")
    add_option("--external", type=Path, metavar="DIRECTORY", help="the modules of cart_pole, mountain_car and bottle")
    add_option("--policy", action="append", default=[], metavar="TASK=PATH", help="replaces a task's policy")
    add_option("--jobs", type=int, default=1, help="runs in parallel (default: 1)")
    add_option("--table-only", action="store_true", help="print the stored results, by default those of every seed")

    # Overrides are separated first, because `--seeds` would consume them.
    arguments, overrides = [], []
    for previous, argument in zip(["", *argv], argv, strict=False):
        is_option_value = previous in ("--policy", "--external", "--output-directory")
        is_override = "=" in argument and not argument.startswith("-") and not is_option_value
        (overrides if is_override else arguments).append(argument)
    options = parser.parse_intermixed_args(arguments)
    options.overrides, options.output_directory = overrides, options.output_directory.resolve()
    options.policies = dict(entry.partition("=")[::2] for entry in options.policy)

    for key in (override.partition("=")[0] for override in overrides):
        if key in RESERVED_OVERRIDES:
            parser.error(f"{key} must be set with {RESERVED_OVERRIDES[key]}")
    for key, minimum in (("episodes", 1), ("jobs", 1), ("evaluation_seed", 0)):
        if getattr(options, key) < minimum:
            parser.error(f"--{key.replace('_', '-')} must be >= {minimum}, got {getattr(options, key)}")
    if not all(name in TASKS and source for name, source in options.policies.items()):
        parser.error(f"--policy must be TASK=PATH with TASK in [{', '.join(TASKS)}], got {options.policy}")
    if options.external and not options.external.is_dir():
        parser.error(f"--external must be a directory, got {options.external}")
    try:
        options.pairs = select_pairs(options)
    except ValueError as error:
        parser.error(str(error))
    return options


def select_pairs(options):
    """Return the `(task name, training seed)` pairs to run.

    Each plain task name is combined with each plain seed, and each `name:seed` adds one pair. The task names default
    to all tasks, unless only `name:seed` pairs are given.
    """

    def parse_seed(text):
        if not text.isdecimal():
            raise ValueError(f"a training seed must be a non-negative integer, got {text!r}")
        return int(text)

    names = [entry for entry in options.tasks if ":" not in entry]
    seeds = [parse_seed(entry) for entry in options.seeds if ":" not in entry]
    single_pairs = [entry.split(":", 1) for entry in [*options.tasks, *options.seeds] if ":" in entry]
    if not names and (seeds or not single_pairs):
        names = list(TASKS)
    pairs = [(name, parse_seed(seed)) for name, seed in single_pairs]
    for name in names:
        stored_paths = options.output_directory.glob(f"{name}-*/result.json") if options.table_only else []
        suffixes = [path.parent.name.removeprefix(f"{name}-") for path in stored_paths]
        stored_seeds = [int(suffix) for suffix in suffixes if suffix.isdecimal()]
        pairs += [(name, seed) for seed in seeds or stored_seeds or [0]]
    for name, _ in pairs:
        if name not in TASKS:
            raise ValueError(f"a task must be one of [{', '.join(TASKS)}], got {name!r}")
    return sorted(set(pairs), key=lambda pair: (list(TASKS).index(pair[0]), pair[1]))
