"""Time how long a large report takes to write and to open in Chromium. The run is only read.

python benchmarks/explorer.py runs/bag 1000 task=bag

The evaluation episodes of a finished run are repeated up to the given count. Each is compressed on its own, so the
repetition does not make the page smaller.
"""

import json
import shutil
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from playwright.sync_api import sync_playwright

from pipelines.config.loader import compose_config
from pipelines.config.schema import validate_config
from pipelines.engine.context import StageContext
from pipelines.engine.runner import execute_stage
from pipelines.evaluation.results import get_result_path, load_metrics
from pipelines.stages.registry import create_run

REPETITION_COUNT = 5
IS_READY = "() => document.querySelector('#value-chart .cursor') && document.querySelector('video')?.readyState > 1"


def repeat_evaluation(source, target, episode_count):
    """Write an evaluation of `episode_count` episodes to the directory `target`."""
    metrics = load_metrics(source)
    (target / "trials").mkdir(parents=True)
    for name in metrics["filters"]:
        for index in range(episode_count):
            path = get_result_path(source, name, index % metrics["evaluate"]["episodes"])
            get_result_path(target, name, index).symlink_to(path.resolve())
    metrics["evaluate"]["episodes"] = episode_count
    (target / "metrics.json").write_text(json.dumps(metrics))


def get_browser_cpu_seconds():
    """Return the CPU time of all processes that this one started."""
    return sum(sum(process.cpu_times()[:2]) for process in psutil.Process().children(recursive=True))


def measure_opening(browser, path):
    """Return the wall time and the CPU time until the first episode's chart and video frame are available."""
    page = browser.new_page()
    page.wait_for_timeout(1000)  # the start of the tab's process is not measured
    start_time, start_cpu_seconds = time.perf_counter(), get_browser_cpu_seconds()
    page.goto(path.as_uri())
    page.wait_for_function(IS_READY)
    seconds = time.perf_counter() - start_time, get_browser_cpu_seconds() - start_cpu_seconds
    page.close()
    return seconds


def main(run_directory, episode_count, *overrides):
    """Print the page's size, the CPU time of the report stage, and the median time to open the page."""
    with TemporaryDirectory() as directory, sync_playwright() as playwright:
        run = create_run(validate_config(compose_config([*overrides])), Path(directory))
        (run.directory / "filter").symlink_to(Path(run_directory, "filter").resolve())
        repeat_evaluation(Path(run_directory, "evaluation"), run.get_directory("evaluation"), int(episode_count))
        start_cpu_seconds, path = time.process_time(), run.directory / "index.html"
        execute_stage(StageContext(run, run.stages["report"], run.directory))
        print(f"Wrote {path.stat().st_size / 1e6:.1f} MB in {time.process_time() - start_cpu_seconds:.1f} s of CPU")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        wall_times, cpu_times = zip(*(measure_opening(browser, path) for _ in range(REPETITION_COUNT)), strict=True)
        print(f"Opened in {median(wall_times):.2f} s, with {median(cpu_times):.2f} s of CPU in all processes")


if __name__ == "__main__":
    main(*sys.argv[1:])
