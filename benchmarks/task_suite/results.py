"""Store the results, and format them as a Markdown table."""

import json

from task_suite.measurements import FALLING_TILT_DEGREES

FILTER_NAMES = ("none", "stop", "cbf", "lookahead")


def read_json(path):
    """Return the value in the JSON file `path`."""
    return json.loads(path.read_text("utf-8"))


def write_json(path, value):
    """Write `value` to `path` atomically."""
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(value, indent=2), "utf-8")
    temporary_path.replace(path)


def get_result_path(name, training_seed, options):
    """Return the path of `result.json` for one task and training seed."""
    return options.output_directory / f"{name}-{training_seed}" / "result.json"


def format_rates(rates):
    """Return the failure and success rates in percent, or a dash if `rates` is missing."""
    return f"{100 * rates['fail']:.1f} / {100 * rates['success']:.1f}" if rates else "–"


def format_row(name, training_seed, result):
    """Return the table cells for one `result`."""
    filters, notes = result.get("filters", {}), [result["status"]]
    if counts := result.get("falling_bottle"):
        step_count, negative_count = counts["step_count"], counts["negative_count"]
        fraction = f" ({negative_count / step_count:.0%})" if step_count else ""
        tilt_range = "{}° to {}°".format(*FALLING_TILT_DEGREES)
        notes.append(f"value < 0 in {negative_count} of {step_count} steps{fraction} at {tilt_range} of tilt")
    return [
        name,
        str(training_seed),
        str(result.get("episodes", "–")),
        *(format_rates(filters.get(filter_name)) for filter_name in FILTER_NAMES),
        format_rates(result.get("reference")),
        f"{100 * filters['cbf']['drift_alarm']:.1f}" if "cbf" in filters else "–",
        {True: "yes", False: "no", None: "–"}[result.get("deployable")],
        f"{result['training_seconds']:.0f}" if "training_seconds" in result else "–",
        "; ".join(filter(None, notes)).replace("|", "\\|"),
    ]


def format_table(results):
    """Return a Markdown table of `results`, which maps `(task name, training seed)` to a result."""
    header = ["Task", "Seed", "Episodes", "Unfiltered", "`stop`", "`cbf`", "`lookahead`", "Reference"]
    header += ["`cbf` drift alarm (%)", "Deployable", "Training (s)", "Notes"]
    rows = [header, ["---"] * len(header), *(format_row(*pair, result) for pair, result in results.items())]
    return "\n".join(["Outcomes are fail / success, in percent.", "", *(f"| {' | '.join(row)} |" for row in rows)])
