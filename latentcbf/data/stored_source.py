"""Episodes that latentcbf has already stored, as the source of an import."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from latentcbf.data.compatibility import ActionSource
from latentcbf.data.declaration import ActionDeclaration
from latentcbf.data.episode import Loader
from latentcbf.data.imported_store import ImportedEpisodeStore
from latentcbf.data.store import EpisodeStore
from latentcbf.errors import DataError
from world_model.spec import RobotSpec


@dataclass(frozen=True)
class StoredSource:
    """The specification and the episode loaders of the stores in one source."""

    spec: RobotSpec
    loaders: list[Loader]
    declaration: ActionDeclaration
    has_pending_kinds: bool
    action_source: ActionSource


def open_stored_source(path: Path) -> StoredSource | None:
    """Open a run directory, the output of `EpisodeWriter`, or one episode store. Return None for any other path.

    A simulated run contributes every store except its scripted demonstrations and the stores of earlier settings.
    """
    if (path / "store.json").is_file():
        directories = [path]
    else:
        directories = [file.parent for file in sorted(path.glob("episodes/*/store.json"))]
        if not directories:
            return None
        directories = [
            directory for directory in directories if directory.name != "demos" and "." not in directory.name
        ]
    stores = [EpisodeStore(directory) for directory in directories]
    loaders: list[Loader] = []
    declaration, has_pending_kinds = ActionDeclaration(), False
    for store in stores:
        if "count" in store.header:  # imported episodes, which never share a run directory with simulated ones
            imported_store = ImportedEpisodeStore(store.directory)
            declaration = imported_store.declaration
            has_pending_kinds = imported_store.has_pending_kinds
            loaders += [partial(imported_store.load, index) for index in range(len(imported_store))]
        else:
            loaders += [partial(store.load, int(file.stem)) for file in sorted(store.directory.glob("[0-9]*.npz"))]
    if not loaders:
        raise DataError(f"source must contain imported, recorded or collected episodes, got none in {path}")
    action_source = ActionSource(**stores[0].header.get("action_source", {}))
    return StoredSource(stores[0].spec, loaders, declaration, has_pending_kinds, action_source)
