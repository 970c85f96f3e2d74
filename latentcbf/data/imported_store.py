"""The store of imported and recorded episodes, in `episodes/imported/` of a run directory.

`store.json` holds the episode count, and readers ignore files with a higher index. Appending is therefore atomic: it
moves the episode files into the store and then replaces `store.json`.

`store.json` also holds the user's `declaration`, and `pending_kinds` until the kind of every action dimension is
decided. Its action bounds are the range of all actions; `fit_training_spec` gives those that a filter uses.
"""

import shutil
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from latentcbf.data.action_evidence import ActionSample, select_sample_indices
from latentcbf.data.action_kinds import KindHint, apply_declaration, resolve_action_kinds
from latentcbf.data.action_limits import fit_action_bounds
from latentcbf.data.compatibility import ActionSource, merge_specs
from latentcbf.data.declaration import ActionDeclaration
from latentcbf.data.episode import Episode, Loader
from latentcbf.data.label_resolution import EpisodeMetadata
from latentcbf.data.labelled_store import LabelledEpisodeStore, create_store_lock
from latentcbf.errors import DataError
from world_model.spec import RobotSpec


class ImportedEpisodeStore(LabelledEpisodeStore):
    """A `LabelledEpisodeStore` with the declaration of its actions."""

    @staticmethod
    def get_directory_in(run_directory: Path) -> Path:
        """Return the directory of the store of `run_directory`, which need not exist."""
        return run_directory / "episodes" / "imported"

    @classmethod
    def find_in(cls, run_directory: Path) -> "ImportedEpisodeStore | None":
        """Return the store of `run_directory`, or None if it has none."""
        directory = cls.get_directory_in(run_directory)
        return cls(directory) if (directory / "store.json").exists() else None

    @property
    def declaration(self) -> ActionDeclaration:
        """Everything that has been declared about the stored actions."""
        return ActionDeclaration(**self.header.get("declaration", {}))

    @property
    def action_source(self) -> ActionSource:
        """What the imported datasets state about the stored actions."""
        return ActionSource(**self.header.get("action_source", {}))

    @property
    def has_pending_kinds(self) -> bool:
        """Whether the action kinds in `spec` are not yet decided."""
        return self.header.get("pending_kinds", False)

    def update_declaration(self, correction: ActionDeclaration) -> None:
        """Merge `correction` into the declaration and decide all action kinds. Only the JSON files are rewritten.

        Raises `AmbiguousActionError`, without writing, if a kind remains ambiguous.
        """
        with create_store_lock(self.directory):
            store = ImportedEpisodeStore(self.directory)  # another process may have appended episodes
            declaration = store.declaration.merge(correction)
            if declaration == store.declaration and not store.has_pending_kinds:
                return
            sample = sample_stored_actions([partial(store.load, index) for index in range(len(store))], store.spec)
            hints = [] if store.has_pending_kinds else list_stored_hints(store.spec)
            spec = resolve_action_kinds(store.spec, declaration, sample, hints)
            store = _write_header(self.directory, spec, len(store), declaration, False, store.action_source)
            self.header, self.spec = store.header, store.spec
            store.write_summary()

    def find_repeated_indices(self) -> set[int]:
        """Return the episodes whose observations and actions equal those of an earlier one."""
        first_indices = {_read_fingerprint(self.get_path(index)): index for index in reversed(range(len(self)))}
        return set(range(len(self))) - set(first_indices.values())

    def fit_training_spec(self) -> RobotSpec:
        """Return `spec` with the action bounds of a filter that is trained on this store."""
        actions = [Episode.load(self.get_path(index), images=False).actions for index in range(len(self))]
        return fit_action_bounds(self.spec, self.declaration, actions)


def sample_stored_actions(loaders: Sequence[Loader], spec: RobotSpec) -> ActionSample:
    """Return the actions and the proprioception of some of the episodes of `loaders`, which have `spec`."""
    episodes = [loaders[index](images=False) for index in select_sample_indices(len(loaders))]
    keys = spec.source_keys.get("proprio", [])
    names = [f"{keys[0] if len(keys) == 1 else 'proprio'}[{column}]" for column in range(spec.proprio_size)]
    return ActionSample([x.actions for x in episodes], [x.observations["proprio"] for x in episodes], names)


def list_stored_hints(spec: RobotSpec) -> list[KindHint]:
    """Return the decided action kinds of `spec` as hints that only a declaration overrides."""
    return [KindHint(kind, "the stored episodes", is_authoritative=True) for kind in spec.action_kinds]


def append_episodes(
    run_directory: Path,
    episodes: Iterable[Episode],
    spec: RobotSpec,
    skip_duplicates: bool = False,
    declaration: ActionDeclaration | None = None,
    has_pending_kinds: bool = False,
    action_source: ActionSource | None = None,
) -> list[int]:
    """Append `episodes` atomically to the store of `run_directory`, and return their indices in it.

    The action bounds are widened to contain their actions. With `skip_duplicates`, an episode that the store already
    has keeps its index, and only its label is corrected. `declaration` is merged into the store's. With
    `has_pending_kinds`, the kinds of `spec` are ignored: the store keeps its own, or they are decided before training.
    `spec` and `action_source` must match the store's.
    """
    directory, staging_directory = ImportedEpisodeStore.get_directory_in(run_directory), run_directory / ".incoming"
    if any((directory.with_name(source) / "store.json").exists() for source in ("demos", "play", "rollouts")):
        raise DataError(f"run_dir must not contain a simulated run, got {run_directory}: give another run_dir")
    with create_store_lock(directory):
        store, indices, staged_paths = ImportedEpisodeStore.find_in(run_directory), list[int](), list[Path]()
        existing_count, declaration = len(store or ()), declaration or ActionDeclaration()
        action_source = action_source or ActionSource()
        if store:
            spec = merge_specs(store.spec, spec, declaration, run_directory)
            action_source = store.action_source.merge(action_source, store.spec, run_directory)
            declaration = store.declaration.merge(declaration)
        if has_pending_kinds and store and not store.has_pending_kinds and declaration == store.declaration:
            spec = replace(spec, absolute_actions=store.spec.absolute_actions, binary_actions=store.spec.binary_actions)
            has_pending_kinds = False
        elif has_pending_kinds:
            spec = apply_declaration(spec, declaration)
        index_by_fingerprint, corrected_paths = {}, set()
        if store and skip_duplicates:
            index_by_fingerprint = {_read_fingerprint(store.get_path(index)): index for index in range(len(store))}
        low, high = np.array([spec.action_low, spec.action_high])
        try:
            staging_directory.mkdir(exist_ok=True)
            for episode in episodes:
                _validate_episode(episode, spec)
                low, high = np.fmin(low, episode.actions.min(axis=0)), np.fmax(high, episode.actions.max(axis=0))
                next_index = existing_count + len(staged_paths)
                episode.save(path := staging_directory / f"{next_index:06d}.npz")
                indices.append(index_by_fingerprint.get(_read_fingerprint(path), next_index))
                if indices[-1] == next_index:
                    staged_paths.append(path)
                elif store and _corrects_label(episode, stored := store.stored_metadata[indices[-1]]):
                    corrected_paths.add(path := staging_directory / store.get_path(indices[-1]).name)
                    replace(episode, name=stored.name).save(path)
            directory.mkdir(parents=True, exist_ok=True)
            for path in (*staged_paths, *corrected_paths):
                path.replace(directory / path.name)
            spec = replace(spec, action_low=low.tolist(), action_high=high.tolist())
            _write_header(
                directory, spec, existing_count + len(staged_paths), declaration, has_pending_kinds, action_source
            )
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
    return indices


def _corrects_label(episode: Episode, stored: EpisodeMetadata) -> bool:
    """Return whether `episode` has a label that differs from `stored`. An outcome does not replace a known step."""
    is_less_precise = episode.onset_unknown and stored.failure_ranges
    return (
        episode.labelled
        and not is_less_precise
        and replace(EpisodeMetadata.from_episode(episode), name=stored.name) != stored
    )


def _write_header(
    directory: Path,
    spec: RobotSpec,
    count: int,
    declaration: ActionDeclaration,
    has_pending_kinds: bool,
    action_source: ActionSource,
) -> ImportedEpisodeStore:
    optional_keys = {
        "declaration": declaration.serialize(),
        "pending_kinds": has_pending_kinds,
        "action_source": action_source.serialize(),
    }
    return ImportedEpisodeStore.create(directory, spec, count=count, **{k: v for k, v in optional_keys.items() if v})


def _read_fingerprint(path: Path) -> tuple:
    """Return the names, sizes and checksums of the observation and action arrays in an episode file."""
    with zipfile.ZipFile(path) as archive:
        members = (member for member in archive.infolist() if member.filename.startswith(("observations", "actions")))
        return tuple(sorted((member.filename, member.file_size, member.CRC) for member in members))


def _validate_episode(episode: Episode, spec: RobotSpec) -> None:
    if len(episode) < 2:
        raise DataError(f"episode {episode.name} must have at least 2 observations, got {len(episode)}")
    shapes = {key: (len(episode), *shape) for key, shape in spec.stored.shapes.items()}
    for key, shape in (shapes | {"actions": (len(episode) - 1, spec.action_size)}).items():
        array = episode.observations.get(key, episode.actions)
        if array.shape != shape:
            raise DataError(f"episode {episode.name}: {key} must have shape {shape}, got {array.shape}")
        if key not in spec.cameras and not np.isfinite(array).all():
            step = np.argwhere(~np.isfinite(array))[0, 0]
            raise DataError(f"episode {episode.name}: {key} must be finite, got {array[step]} at step {step}")
