"""Run the default pipeline on each benchmark task, and print one Markdown table of the results.

    pip install -e ".[benchmark]"
    python benchmarks/tasks.py --external DIRECTORY --seeds 0 1 --jobs 2 workers=2
    python benchmarks/tasks.py lunar_lander car_racing:1 --episodes 4 size=tiny
    python benchmarks/tasks.py --table-only

Each pair of task and training seed writes `<output directory>/<task>-<seed>/`, which holds `log.txt`, `result.json`
and the run directory `run/`. Repeating a command resumes it. The exit code is 1 if a pair stopped before its report.
"""

import sys
from concurrent.futures import ProcessPoolExecutor

from task_suite.definitions import TASKS
from task_suite.options import parse_options
from task_suite.results import format_table, get_result_path, read_json
from task_suite.runner import run_benchmark
from task_suite.subprocesses import configure_environment


def main(argv):
    """Run the selected benchmarks, print the table, and return the exit code."""
    options = parse_options(argv, __doc__)
    pairs = options.pairs
    if not options.table_only:
        skipped_names = [name for name in dict(pairs) if TASKS[name].is_external and not options.external]
        if skipped_names:
            print(f"Skipping {', '.join(skipped_names)}: --external DIRECTORY is required", file=sys.stderr)
        pairs = [pair for pair in pairs if pair[0] not in skipped_names]
        configure_environment(options.external)
        # A new process for each pair releases its simulator and networks before the next pair trains.
        with ProcessPoolExecutor(options.jobs, max_tasks_per_child=1) as executor:
            try:
                for future in [executor.submit(run_benchmark, *pair, options) for pair in pairs]:
                    future.result()
            finally:
                executor.shutdown(cancel_futures=True)
    paths = {pair: get_result_path(*pair, options) for pair in pairs}
    results = {pair: read_json(path) if path.exists() else {"status": "not run"} for pair, path in paths.items()}
    print(format_table(results))
    return int(not options.table_only and any(result["status"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
