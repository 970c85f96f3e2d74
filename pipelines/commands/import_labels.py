"""The part of `latentcbf import` that applies labels to episodes that a run directory already has."""

from collections.abc import Sequence
from pathlib import Path

from latentcbf.data.imported_store import ImportedEpisodeStore
from latentcbf.data.label_resolution import EpisodeMetadata
from latentcbf.data.labels import Labels, LabelStatus, Notes
from latentcbf.data.onset.updater import LabelEstimator, describe_estimates
from latentcbf.data.source_labels import SourceLabels


def apply_file_labels(store: ImportedEpisodeStore, labels: Labels, notes: Notes) -> None:
    """Add `labels` and `notes` to `labels.csv`. An outcome does not replace a step that agrees with it."""
    has_step = {index for index, label in store.labels.items() if isinstance(label, int)}
    labels = {index: x for index, x in labels.items() if not (x is LabelStatus.FAILURE and index in has_step)}
    if labels or notes:
        store.update_labels(labels, notes=notes)


def import_label_file(store: ImportedEpisodeStore, path: Path) -> None:
    """Apply the CSV file at `path`, whose rows refer to the episodes of `store`."""
    if path.resolve() != store.labels_path.resolve() or not path.exists():  # its own file already applies
        label_file = store.read_label_file(path)
        apply_file_labels(store, label_file.labels, label_file.list_notes())


def reconcile_labels(
    store: ImportedEpisodeStore, previous: Sequence[EpisodeMetadata], indices: list[int], source: SourceLabels
) -> None:
    """Give the labels that a source corrected priority over `labels.csv`, and copy the source's notes to that file.

    `previous` is the stored metadata before the import, and `indices` maps the source's episodes to those of `store`.
    """
    current, user_labels = store.stored_metadata, store.labels
    corrected = {index for index in indices if index < len(previous) and previous[index] != current[index]}
    outdated = [
        index
        for index in corrected & user_labels.keys()
        if not (current[index].estimated and isinstance(user_labels[index], int))  # a step refines an outcome
    ]
    if outdated:
        store.update_labels({}, outdated)
    file_labels = {indices[index]: label for index, label in source.labels.items() if source.is_from_file}
    if source.is_from_file:
        unlisted = [index for index in indices if index < len(previous) and index not in file_labels]
        file_labels |= {i: LabelStatus.UNLABELLED for i in unlisted if current[i].labelled and i not in user_labels}
    overrides = {i: x for i, x in file_labels.items() if i in store.labels or x is LabelStatus.UNLABELLED}
    apply_file_labels(store, overrides, {indices[index]: cells for index, cells in source.notes.items()})
    if corrected:
        print(f"Replaced the labels of {len(corrected)} episodes that were already imported.")


def update_model_labels(store: ImportedEpisodeStore, recovery: bool | None) -> None:
    """Estimate the labels that `store` lacks, and print which were estimated and how recoveries are read."""
    LabelEstimator().update_store(store, recovery)
    if description := describe_estimates(store):
        print(description, flush=True)
