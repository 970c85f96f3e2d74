"""`latentcbf audit`: run a filter on recorded episodes, or read its decision log."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from latentcbf.audit import audit_episodes
from latentcbf.data.episode import Episode
from latentcbf.data.files import atomic_write, write_json
from latentcbf.data.imported_store import ImportedEpisodeStore
from latentcbf.data.label_resolution import EpisodeMetadata, apply_user_label
from latentcbf.data.labels import read_label_file
from latentcbf.data.store import EpisodeStore
from latentcbf.runtime.decision_log import read_decision_log
from pipelines.commands.filter_source import load_checkpoint
from pipelines.commands.import_dataset import read_source
from pipelines.commands.invocation import Invocation
from pipelines.config.schema import ExternalInputs
from pipelines.console import format_columns, track_progress
from pipelines.errors import UsageError
from pipelines.evaluation.metrics import summarize_audit
from pipelines.report.explorer.payload import record_videos
from pipelines.report.explorer.recorded import build_audit_explorer, build_log_explorer
from pipelines.report.page import render_page
from pipelines.report.tables import build_audit_rows, build_log_rows
from pipelines.stages.inputs import list_loaders
from pipelines.stages.registry import create_run
from world_model.spec import RobotSpec


def audit_filter(invocation: Invocation) -> None:
    """Write the explorer to `audit.html` in the run directory, for a decision log or for recorded episodes."""
    source = Path(invocation.config.source or "").expanduser()
    content = summarize_decision_log(invocation, source) if is_decision_log(source) else run_audit(invocation)
    path = invocation.run_directory / "audit.html"
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(render_page("audit.html", **content).encode())
    print(f"{format_columns(content['rows'])}\nWrote {path}")


def is_decision_log(path: Path) -> bool:
    """Return whether `path` is a file of JSON lines. `log=` accepts any name, and no dataset format is JSON."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".jsonl" or file.read(2) == b'{"'


def summarize_decision_log(invocation: Invocation, path: Path) -> dict[str, Any]:
    """Return the page's variables for the decision log at `path`. `labels=` gives the outcomes."""
    tables, labels_path = read_decision_log(path), invocation.config.labels
    episodes, labels = [EpisodeMetadata(str(index), len(table) + 1) for index, table in enumerate(tables)], {}
    if labels_path:
        names = [episode.name for episode in episodes]
        label_file = read_label_file(Path(labels_path).expanduser(), names, lambda index: episodes[index].frame_count)
        labelled = {index: apply_user_label(episodes[index], label) for index, label in label_file.labels.items()}
        labels = {index: x.first_failure for index, x in labelled.items() if x.labelled and x.estimated != "outcome"}
    return {"log_name": path.name, "rows": build_log_rows(tables), "explorer": build_log_explorer(tables, labels)}


def run_audit(invocation: Invocation) -> dict[str, Any]:
    """Run the filter on the episodes, write `audit.json`, and return the page's variables."""
    checkpoint, megabytes, videos = load_checkpoint(invocation), invocation.config.report.video_megabytes, list[bytes]()
    with track_progress(read_audited_episodes(invocation, checkpoint.spec), "audit") as episodes:
        named_episodes = (replace(episode, name=episode.name or str(index)) for index, episode in enumerate(episodes))
        results = audit_episodes(checkpoint, record_videos(report_unknown_onsets(named_episodes), videos, megabytes))
    if not results:
        raise UsageError("audit requires at least one episode, got none: give source=")
    summary, path = (
        summarize_audit(results, checkpoint.thresholds.lead_time_steps),
        invocation.run_directory / "audit.json",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, summary)
    print(f"Wrote {path}")
    explorer = build_audit_explorer(checkpoint, results, videos, megabytes)
    return {"log_name": None, "metrics": {"audit": summary}, "rows": build_audit_rows(summary), "explorer": explorer}


def report_unknown_onsets(episodes: Iterator[Episode]) -> Iterator[Episode]:
    """Yield `episodes`, and then print how many of them fail at an unknown step."""
    unknown_count = 0
    for episode in episodes:
        unknown_count += bool(episode.onset_unknown)
        yield episode
    if unknown_count:
        print(
            f"{unknown_count} failing episodes have only an outcome. Their warning time is measured to the estimated "
            "onset if they are imported, and otherwise to their last step."
        )


def read_audited_episodes(invocation: Invocation, spec: RobotSpec) -> Iterator[Episode]:
    """Yield the episodes of `source=`, which is a dataset or a store; or else the run's episodes outside training."""
    config, run_directory = invocation.config, invocation.run_directory
    source = Path(config.source).expanduser() if config.source else run_directory
    imported_store, is_store = ImportedEpisodeStore.find_in(source), (source / "store.json").exists()
    delay_actions = partial(Episode.delay_actions, steps=config.robot.delay or 0)
    if config.source and not (imported_store or is_store):
        with read_source(config, spec) as (_, _, episodes):
            yield from map(delay_actions, episodes)
    elif config.labels:
        raise UsageError("labels= requires a dataset: for a run's own episodes, use `latentcbf import labels=`")
    elif imported_store and (config.source or not (run_directory / "split").exists()):
        yield from map(delay_actions, map(imported_store.load, range(len(imported_store))))
    elif is_store:
        store = EpisodeStore(source)
        yield from (store.load(int(path.stem)) for path in sorted(source.glob("[0-9]*.npz")))
    else:
        run = create_run(replace(config, external_inputs=ExternalInputs()), run_directory)
        yield from (
            load() for load in list_loaders(run, "test" if imported_store else "held_out", ("play", "rollouts"))
        )
