"""Run the variants, and write `reproduce/index.html` and `reproduce/results.json`."""

import pkgutil

from latentcbf.data.files import atomic_write, write_json
from pipelines.commands.invocation import Invocation
from pipelines.commands.reproduce.comparison import build_comparison, load_run_results
from pipelines.commands.reproduce.variants import run_variants
from pipelines.commands.run import update_stages
from pipelines.engine.run import Run
from pipelines.errors import UsageError
from pipelines.report import charts
from pipelines.report.page import render_page
from pipelines.stages.registry import create_run


def reproduce_results(invocation: Invocation) -> None:
    """Update the main run, and compare it with its variants."""
    base = create_run(invocation.config, invocation.run_directory)
    with update_stages(base, invocation):
        write_comparison(base, invocation.effective_overrides)


def write_comparison(base: Run, overrides: list[str]) -> None:
    """Run the variants of `base` with the command's `overrides`, and write and print the comparison."""
    if base.imported_store:
        raise UsageError(
            f"run_dir must have no imported episodes for reproduce, got {base.directory}: use `latentcbf run`"
        )
    section, task, variants = base.config.reproduce, base.config.task, run_variants(base, overrides)
    ground_truth = pkgutil.resolve_name(task.ground_truth) if task.ground_truth else None
    grids = {"smooth": ground_truth(), "binary": ground_truth(binary=True)} if ground_truth else {}
    comparison, figures = build_comparison(base, variants, grids), {}
    sources = {title: source.split(".") for title, source in section.traces.items()}
    traces = {title: load_run_results(variants[run])[name] for title, (run, name) in sources.items() if run in variants}
    if traces:
        figures["The scripted diagonal lift"] = charts.plot_proprio_trajectories(traces, section.trace_axes)
    if grids:
        figures["Exact values from a smooth and a binary margin"] = charts.plot_exact_values(grids)

    output_directory = base.directory / "reproduce"
    output_directory.mkdir(exist_ok=True)
    write_json(output_directory / "results.json", comparison)
    with atomic_write(output_directory / "index.html") as file:
        file.write(render_page("reproduce.html", **comparison, figures=figures).encode())
    print()
    for check in comparison["effects"]:
        status = "appears" if check["appears"] else "does not appear"
        print(f"{check['claim']}: {status} ({check['lower']:.3f} against {check['higher']:.3f})")
    print(f"\nTables and figures: {output_directory / 'index.html'}")
