"""`latentcbf import`: add a dataset, or labels, to a run directory."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from latentcbf.data.action_evidence import ActionSample
from latentcbf.data.action_kinds import AmbiguousActionError, KindHint, apply_declaration, resolve_action_kinds
from latentcbf.data.compatibility import ActionSource
from latentcbf.data.declaration import ActionDeclaration
from latentcbf.data.episode import Episode
from latentcbf.data.files import atomic_write
from latentcbf.data.imported_store import (
    ImportedEpisodeStore,
    append_episodes,
    list_stored_hints,
    sample_stored_actions,
)
from latentcbf.data.importer import Importer
from latentcbf.data.labels import read_label_file
from latentcbf.data.readers import open_dataset
from latentcbf.data.source_labels import SourceLabels, read_dataset_labels, read_outcome_flags
from latentcbf.data.stored_source import StoredSource, open_stored_source
from latentcbf.errors import DataError
from latentcbf.models.checkpoint import FilterCheckpoint
from pipelines.commands.import_labels import import_label_file, reconcile_labels, update_model_labels
from pipelines.commands.invocation import Invocation
from pipelines.commands.robot_declaration import check_filter_kinds
from pipelines.config.schema import Config
from pipelines.console import format_columns, track_progress
from pipelines.errors import UsageError
from pipelines.report.contact_sheet import render_contact_sheet
from world_model.spec import RobotSpec

MIN_EVIDENCE_STEPS = 30  # a smaller dataset can be neither classified nor trained on, so its kinds stay pending


def import_dataset(invocation: Invocation) -> None:
    """Import `source=`, apply `labels=` and `robot.*`, and write the run's episode summary and contact sheet."""
    config, run_directory = invocation.config, invocation.run_directory
    store = ImportedEpisodeStore.find_in(run_directory)
    declaration = ActionDeclaration.from_config(config.robot)
    if config.source:
        store = _import_source(config, run_directory, store)
    elif store and (config.labels or declaration.serialize() or config.label.recovery is not None):
        if config.labels:
            import_label_file(store, Path(config.labels).expanduser())
        if declaration.serialize():
            store.update_declaration(declaration)
            print(format_columns(_list_action_rows(store.spec)))
    else:
        raise UsageError(
            f"source must be set, unless labels= or a robot.* key is set and {run_directory} has episodes: "
            "give source=PATH"
        )

    update_model_labels(store, config.label.recovery)
    summary, sheet_path = store.write_summary(), store.directory.with_name("contact_sheet.png")
    with atomic_write(sheet_path) as file:
        render_contact_sheet(store).save(file, "PNG")
    failing_count = sum(step is not None for step in summary["first_failure"])
    labelled_count = sum(summary["labelled"])
    print(
        f"{run_directory} has {failing_count} failing, {labelled_count - failing_count} safe and "
        f"{len(store) - labelled_count} unlabelled episodes, of {sum(summary['frames']):,} frames.\n"
        f"Check the labels in {sheet_path}"
    )


def _import_source(config: Config, run_directory: Path, store: ImportedEpisodeStore | None) -> ImportedEpisodeStore:
    """Append the episodes of `config.source` to `store`, relabel those it already has, and return the updated store."""
    source = Path(config.source or "").expanduser().resolve()
    stored_source = open_stored_source(source)
    # Of a run directory only episodes/ is read, so another subdirectory, such as adapted/, may be written.
    input_directory = source / "episodes" if stored_source and (source / "episodes").is_dir() else source
    if run_directory.resolve() == source or run_directory.resolve().is_relative_to(input_directory):
        raise UsageError(f"run_dir must be outside {config.source}, which is never written to, got {run_directory}")
    declaration = ActionDeclaration.from_config(config.robot)
    if initial_filter := config.external_inputs.initial_filter:
        filter_spec = FilterCheckpoint.load(initial_filter).spec
        check_filter_kinds(config.robot, filter_spec)
        declaration = declaration.merge(ActionDeclaration.from_spec(filter_spec))

    def append_source(
        episodes: Iterator[Episode],
        episode_count: int,
        spec: RobotSpec,
        action_source: ActionSource,
        sample: ActionSample,
        hints: Sequence[KindHint | None],
    ) -> list[int]:
        """Decide the action kinds, append the `episodes` that are not duplicates, and return the index of every one."""
        if store:  # a mismatch would otherwise be reported as an ambiguous kind
            store.action_source.merge(action_source, store.spec, run_directory)
        spec, is_pending = _decide_kinds(spec, declaration, sample, hints, store)
        pending_rows = [("robot.absolute", "too few steps to infer: declare it, or import more episodes")]
        print(format_columns(pending_rows if is_pending else _list_action_rows(spec)), flush=True)
        run_directory.mkdir(parents=True, exist_ok=True)
        with track_progress(episodes, "import", episode_count) as tracked_episodes:  # closes before an error is printed
            return append_episodes(run_directory, tracked_episodes, spec, True, declaration, is_pending, action_source)

    previous_metadata = store.stored_metadata if store else []
    if stored_source:
        labels, episodes = _read_stored_source(config, stored_source)
        spec, loaders = stored_source.spec, stored_source.loaders
        declaration = declaration if store else stored_source.declaration.merge(declaration)
        hints = [] if stored_source.has_pending_kinds else list_stored_hints(spec)
        indices = append_source(
            episodes, len(loaders), spec, stored_source.action_source, sample_stored_actions(loaders, spec), hints
        )
    else:
        with read_source(config, store.spec if store else None) as (importer, labels, episodes):
            sample, episode_count = importer.sample_actions(), len(importer.dataset.episode_names)
            indices = append_source(
                episodes, episode_count, importer.spec, importer.action_source, sample, importer.list_kind_hints(sample)
            )
    previous_count, store = len(store or ()), ImportedEpisodeStore(ImportedEpisodeStore.get_directory_in(run_directory))
    reconcile_labels(store, previous_metadata, indices, labels)
    duplicate_count = sum(index < previous_count for index in indices)
    print(f"Added {len(store) - previous_count} episodes; {duplicate_count} were already imported.")
    return store


def _decide_kinds(
    spec: RobotSpec,
    declaration: ActionDeclaration,
    sample: ActionSample,
    hints: Sequence[KindHint | None],
    store: ImportedEpisodeStore | None,
) -> tuple[RobotSpec, bool]:
    """Return `spec` with the action kinds for its episodes in `store`, and whether the kinds remain pending."""
    previous_kinds = []
    if store and store.spec.action_size == spec.action_size:
        declaration = store.declaration.merge(declaration)
        previous_kinds = [] if store.has_pending_kinds else store.spec.action_kinds
    try:
        return resolve_action_kinds(spec, declaration, sample, hints, previous_kinds), False
    except AmbiguousActionError:
        if previous_kinds or sample.step_count >= MIN_EVIDENCE_STEPS:
            raise
        return apply_declaration(spec, declaration), True


def _list_action_rows(spec: RobotSpec) -> list[tuple[str, str]]:
    """Return the table rows of the settings that describe the actions of `spec`."""
    return [
        ("robot.absolute", f"{spec.absolute_actions or 'none'}: on a fault targets are held, and velocities are 0"),
        ("robot.binary", f"{spec.binary_actions or 'none'}"),
        ("robot.names", ", ".join(spec.action_names or ["none"])),
        ("robot.rate", f"{spec.control_rate:g} Hz" if spec.control_rate else "unknown"),
    ]


def _read_stored_source(config: Config, source: StoredSource) -> tuple[SourceLabels, Iterator[Episode]]:
    """Return the labels and the episodes of `source`. `config.labels` replaces all of their labels."""
    if not config.labels:
        return SourceLabels(), (load() for load in source.loaders)
    episodes = [load(images=False) for load in source.loaders]
    names = [episode.name for episode in episodes]
    label_file = read_label_file(Path(config.labels).expanduser(), names, lambda index: len(episodes[index]))
    labels = SourceLabels.from_file(label_file)
    return labels, labels.apply_to(load() for load in source.loaders)


@contextmanager
def read_source(
    config: Config, existing_spec: RobotSpec | None
) -> Iterator[tuple[Importer, SourceLabels, Iterator[Episode]]]:
    """Open the dataset `config.source`, print the selected keys, and yield its importer, labels and episodes.

    `config.labels` replaces all labels of the dataset. `existing_spec` is passed to `Importer`.
    """
    source = Path(config.source or "").expanduser()
    rate = config.robot.rate or (existing_spec.control_rate if existing_spec else None)  # a bag is resampled to it
    try:
        with open_dataset(source, replace(config.robot, rate=rate)) as dataset:
            if dataset.skipped:
                print(_format_skipped(dataset.skipped), flush=True)
            importer = Importer(dataset, config.robot, existing_spec)
            if config.labels:
                labels = read_dataset_labels(Path(config.labels).expanduser(), dataset, importer.count_frames)
            else:
                labels = read_outcome_flags(dataset, importer.keys.failure, config.label.success)
            print(f"{_format_selection(importer, labels.success_key)}\n{labels.description}".strip(), flush=True)
            yield importer, labels, labels.apply_to(importer)
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, RuntimeError, zipfile.BadZipFile) as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"cannot read {source}: {type(error).__name__}: {cause}") from error


def _format_skipped(skipped: Mapping[str, str]) -> str:
    """Return a list of the `skipped` names. Those whose causes differ only in numbers share one line."""
    names_by_cause: dict[str, list[str]] = {}
    for name, cause in skipped.items():
        names_by_cause.setdefault(re.sub(r"\d+", "", cause), []).append(name)
    lines = []
    for names in names_by_cause.values():
        count = "" if len(names) == 1 else f" ({len(names)}); for the first"
        lines.append(f"Skipped {_format_ranges(names)}{count}: {skipped[names[0]]}")
    return "\n".join(lines)


def _format_ranges(names: list[str]) -> str:
    """Return `names` as a list in which consecutive numbers are a range: `demo_0, demo_4 to demo_9`."""
    numbers = [int(match[0]) if (match := re.search(r"\d+$", name)) else -2 for name in names]
    runs = ([name for _, name in run] for _, run in groupby(enumerate(names), lambda x: numbers[x[0]] - x[0]))
    return ", ".join(run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs)


def _format_selection(importer: Importer, success_key: str | None) -> str:
    """Return a table of the `robot.*` settings that `importer` uses."""
    keys, spec, dataset = importer.keys, importer.spec, importer.dataset
    cameras = ("{} ({}×{}) as {}".format(key, *spec.cameras[name], name) for name, key in keys.cameras.items())
    rows = [
        ("robot.cameras", ", ".join(cameras)),
        ("robot.proprio", f"{', '.join(keys.proprio)} ({spec.proprio_size} dimensions)" if keys.proprio else "none"),
        ("robot.action", f"{', '.join(keys.actions)} ({spec.action_size} dimensions)"),
        ("robot.failure", keys.failure or "none"),
        ("not used", ", ".join(key for key in keys.unused if key != success_key) or "nothing"),
    ]
    return f"{dataset.format_name}, {len(dataset.episode_names)} episodes. Any key can be set:\n{format_columns(rows)}"
