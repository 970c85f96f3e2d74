"""Train and evaluate one task with one training seed."""

import shutil
import sys
import traceback

from task_suite.definitions import TASKS
from task_suite.measurements import get_evaluation_seeds, measure_falling_bottle, measure_reference
from task_suite.results import get_result_path, read_json, write_json
from task_suite.subprocesses import CommandError, format_exit, run_pipeline, run_python

NON_TRAINING_STAGES = {"demos", "policy", "play", "rollouts", "filtered", "filter", "evaluation", "report"}
BOTTLE_RECORDED_EPISODE_COUNT = 300


def sum_training_seconds(run_directory):
    """Return the total duration of the stages in `run_directory` that train a network of the filter."""
    paths = [*run_directory.glob("*/stage.json"), *run_directory.glob("episodes/*/stage.json")]
    return sum(read_json(path)["seconds"] for path in paths if path.parent.name not in NON_TRAINING_STAGES)


def record_episodes(script_path, run_directory, training_seed, log_path):
    """Record into a staging directory, so that an interrupted recording is never trained on."""
    if run_directory.exists():
        return
    staging_directory = run_directory.with_name("recording")
    shutil.rmtree(staging_directory, ignore_errors=True)
    first_seed = training_seed * BOTTLE_RECORDED_EPISODE_COUNT
    exit_code, output = run_python([script_path, staging_directory, first_seed], log_path)
    if exit_code:
        raise CommandError(format_exit(exit_code, output))
    staging_directory.rename(run_directory)


def train_and_evaluate(name, training_seed, output_directory, options):
    """Yield the fields of the result as they become available."""
    task, run_directory, log_path = TASKS[name], output_directory / "run", output_directory / "log.txt"
    policy_source = options.policies.get(name, task.policy)
    training = [f"run_dir={run_directory}", f"seed={training_seed}"]
    simulation = [
        f"task={task.task_config}" if task.task_config else f"task.env={task.env_id}",
        *([f"policy={policy_source}"] if policy_source else []),
        f"evaluate.episodes={options.episodes}",
        f"evaluate.seed={options.evaluation_seed}",
    ]
    if task.recording_script:
        record_episodes(options.external / task.recording_script, run_directory, training_seed, log_path)
    else:
        training += simulation
    report = run_pipeline(["run", *training, *options.overrides], run_directory / "report" / "report.json", log_path)
    yield "deployable", (report.get("assessment") or {}).get("deployable")
    yield "training_seconds", sum_training_seconds(run_directory)

    if task.recording_script:
        evaluation_directory, filter_directory = output_directory / "closed_loop", run_directory / "filter"
        arguments = ["evaluate", f"run_dir={evaluation_directory}", f"filter={filter_directory}", *simulation]
        metrics_path = evaluation_directory / "evaluation" / "metrics.json"
        report = run_pipeline([*arguments, *options.overrides], metrics_path, log_path)

    from policies import load_policy

    has_plan = hasattr(load_policy(policy_source or run_directory / "policy"), "plan")
    if "filters" not in report:
        raise CommandError(report["assessment"]["reasons"][0])
    yield "filters", {key: row for key, row in report["filters"].items() if key != "lookahead" or has_plan}
    if name == "bottle":
        episode_seeds = get_evaluation_seeds(options)
        yield "falling_bottle", measure_falling_bottle(task, policy_source, run_directory / "filter", episode_seeds)


def evaluate_reference(name, training_seed, output_directory, options):
    """Yield the `reference` field of the result, which is cached for each set of evaluation episodes."""
    cache_path = output_directory / f"reference-{options.evaluation_seed}-{options.episodes}.json"
    if not cache_path.exists():
        write_json(cache_path, measure_reference(TASKS[name], get_evaluation_seeds(options)))
    yield "reference", read_json(cache_path)


def run_benchmark(name, training_seed, options):
    """Run one task with one training seed, and write its `result.json`. Errors are recorded there, not raised."""
    result_path = get_result_path(name, training_seed, options)
    output_directory = result_path.parent
    output_directory.mkdir(parents=True, exist_ok=True)
    result = {"episodes": options.episodes, "evaluation_seed": options.evaluation_seed, "overrides": options.overrides}
    write_json(result_path, result | {"status": "running or interrupted"})
    print(f"{name}:{training_seed}: logging to {output_directory / 'log.txt'}", file=sys.stderr, flush=True)
    errors = []
    for label, generate_fields in (("stopped", train_and_evaluate), ("reference stopped", evaluate_reference)):
        try:
            for key, value in generate_fields(name, training_seed, output_directory, options):
                result[key] = value
        except CommandError as error:
            errors.append(f"{label} with {error}")
        except Exception as error:
            errors.append(f"{label} with {error!r}")
            with (output_directory / "log.txt").open("a", encoding="utf-8") as log_file:
                traceback.print_exc(file=log_file)
    write_json(result_path, result | {"status": "; ".join(errors)})
    print(f"{name}:{training_seed}: {'; '.join(errors) or 'done'}", file=sys.stderr, flush=True)
