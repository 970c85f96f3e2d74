"""The end of a command: the assessment in the terminal, the report of an early stop, and the exit status."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from latentcbf.errors import TrainingValidationError
from pipelines.engine.run import Run
from pipelines.engine.runner import publish_placeholder
from pipelines.errors import UsageError
from pipelines.evaluation.assessment import Assessment, assess_metrics, assess_stopped_run, format_assessment
from pipelines.evaluation.results import load_metrics
from pipelines.report.page import write_report
from pipelines.report.tables import format_metrics_table


def print_results(run: Run, has_report: bool = True) -> Assessment:
    """Print the evaluation table, the path of the report and the assessment, and return the assessment."""
    metrics = load_metrics(run.get_directory("evaluation"))
    assessment = assess_metrics(metrics)
    print(f"\n{format_metrics_table(metrics)}")
    if has_report:
        print(f"\nReport: {run.get_directory('report') / 'index.html'}")
    print(f"\n{format_assessment(assessment)}", flush=True)
    return assessment


@contextmanager
def report_early_stop(run: Run) -> Iterator[None]:
    """If the block raises `TrainingValidationError`, write a report that states the error, and re-raise."""
    try:
        yield
    except TrainingValidationError as error:
        assessment, metrics = assess_stopped_run(str(error)), {"task": run.config.task.name}
        write_output = partial(write_report, template="stopped.html", assessment=assessment, metrics=metrics)
        with suppress(UsageError):  # a report directory that latentcbf did not write is left unchanged
            publish_placeholder(run, run.stages["report"], write_output)
        print(f"\n{format_assessment(assessment)}", flush=True)
        raise


def require_deployable(assessment: Assessment, run: Run) -> None:
    """Fail the command if the filter is not deployable, unless `calibrate.check` is false."""
    if run.config.calibrate.check and not assessment.deployable:
        raise UsageError(
            f"the filter is not deployable: see {run.get_directory('report') / 'index.html'} "
            "(calibrate.check=false gives exit status 0)"
        )
