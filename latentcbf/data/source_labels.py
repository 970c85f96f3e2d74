"""Labels that a source gives for whole episodes: a CSV file, a success flag, or one failure flag for all frames."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from latentcbf.data.columns import is_vector_column
from latentcbf.data.episode import MAX_EPISODE_STEPS, Episode
from latentcbf.data.label_resolution import EpisodeMetadata, apply_user_label
from latentcbf.data.labels import Label, LabelFile, Labels, LabelStatus, Notes, read_label_file
from latentcbf.data.readers.dataset import Dataset
from latentcbf.errors import DataError

SUCCESS_KEY = re.compile(r"(.*[/.])?(is_|episode_|task_)?(success|successful|succeeded)", re.IGNORECASE)


@dataclass(frozen=True)
class SourceLabels:
    """Labels and notes by the index in a source. They replace the per-frame labels of their episodes."""

    labels: Labels = field(default_factory=dict)
    notes: Notes = field(default_factory=dict)
    is_from_file: bool = False  # a user's file, which leaves the episodes that it does not list unlabelled
    successes: dict[int, bool] = field(default_factory=dict)
    success_key: str | None = None
    description: str = ""  # how the dataset's flags were read

    @classmethod
    def from_file(cls, label_file: LabelFile) -> "SourceLabels":
        """Return the labels and notes of a user's file."""
        return cls(label_file.labels, label_file.list_notes(), is_from_file=True)

    def apply_to(self, episodes: Iterable[Episode]) -> Iterator[Episode]:
        """Yield the source's `episodes` with these labels."""
        for index, episode in enumerate(episodes):
            if index in self.labels or self.is_from_file:
                episode = _replace_label(episode, self.labels.get(index, LabelStatus.UNLABELLED))
            yield replace(episode, success=self.successes.get(index, episode.success))


def _replace_label(episode: Episode, label: Label) -> Episode:
    label = LabelStatus.UNLABELLED if label is LabelStatus.MODEL else label
    return apply_user_label(EpisodeMetadata(episode.name, len(episode)), label).apply_to(episode)


def read_dataset_labels(path: Path, dataset: Dataset, count_frames: Callable[[int], int]) -> SourceLabels:
    """Return the labels in the CSV file at `path` by index in `dataset`. The file's indices count skipped episodes."""
    names = dataset.listed_names or dataset.episode_names
    index_by_name = {name: index for index, name in enumerate(dataset.episode_names)}
    indices = {listed: index_by_name[name] for listed, name in enumerate(names) if name in index_by_name}
    label_file = read_label_file(path, names, lambda x: count_frames(indices[x]) if x in indices else MAX_EPISODE_STEPS)
    return SourceLabels(
        {indices[listed]: label for listed, label in label_file.labels.items() if listed in indices},
        {indices[listed]: notes for listed, notes in label_file.list_notes().items() if listed in indices},
        is_from_file=True,
    )


def read_outcome_flags(dataset: Dataset, failure_key: str | None, success_key: str | bool | None) -> SourceLabels:
    """Return the outcomes in the columns of `dataset`. No episode with per-frame failure labels gets one.

    `success_key` names the success flag. None detects it by name, and False ignores it.
    """
    key, successes, description = _read_successes(dataset, success_key)
    labels = Labels()
    if failure_key is None:
        labels = {index: None if is_success else LabelStatus.FAILURE for index, is_success in successes.items()}
        if labels:
            description += " An episode without it counts as a failure; label.success=false ignores the flag."
    elif failing_indices := _find_constant_failures(dataset, failure_key):
        labels = dict.fromkeys(failing_indices, LabelStatus.FAILURE)
        description = f"{failure_key} is constant within every episode, so it is read as the episode's outcome."
    return SourceLabels(labels, successes=successes, success_key=key, description=description)


def _read_flags(dataset: Dataset, key: str) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index and the column `key` of each episode that has a value in it."""
    for index in range(len(dataset.episode_names)):
        column = dataset.read_columns(index).get(key.partition(":")[0])
        if column is not None and not np.isnan(values := np.asarray(column[:], np.float32)).all():
            yield index, values > 0


def _find_constant_failures(dataset: Dataset, failure_key: str) -> list[int]:
    """Return the failing episodes if `failure_key` changes within no episode, and otherwise none."""
    failing_indices = []
    for index, flags in _read_flags(dataset, failure_key):
        if flags.any() != flags.all():
            return []
        failing_indices += [index] * bool(flags.any())
    return failing_indices


def _find_flag_keys(dataset: Dataset, pattern: re.Pattern) -> list[str]:
    """Return the numeric columns that match `pattern`, in the first episode that has one."""
    for index in range(len(dataset.episode_names) if dataset.list_keys else 1):
        if dataset.list_keys is None or any(map(pattern.fullmatch, dataset.list_keys(index))):
            columns = dataset.read_columns(index)
            return [key for key in columns if pattern.fullmatch(key) and is_vector_column(columns[key])]
    return []


def _read_successes(dataset: Dataset, success_key: str | bool | None) -> tuple[str | None, dict[int, bool], str]:
    """Return the success flag's key, whether each episode has it at any step, and a sentence about how it was read."""
    if success_key is False:
        return None, {}, ""
    pattern = re.compile(re.escape(success_key)) if isinstance(success_key, str) else SUCCESS_KEY
    keys = _find_flag_keys(dataset, pattern)
    if success_key and len(keys) != 1:
        raise DataError(f"label.success must name one numeric column of the dataset, got {success_key}")
    if len(keys) != 1:
        return None, {}, f"The success flags {keys} are ignored: select one with label.success=KEY." if keys else ""
    (key,) = keys
    successes = {index: bool(flags.any()) for index, flags in _read_flags(dataset, key)}
    if not success_key and not any(successes.values()):
        return None, {}, f"{key} is never true, so it is ignored. label.success={key} makes every episode a failure."
    return key, successes, f"{key} marks {sum(successes.values())} of {len(successes)} episodes as successful."
