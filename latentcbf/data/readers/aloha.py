"""Read the layout of ALOHA, ACT and Mobile ALOHA: one HDF5 file for each episode."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path

from latentcbf.data.readers.dataset import Columns, Dataset, is_downloaded, name_episode_paths, wrap_read_errors
from latentcbf.data.readers.hdf5_columns import read_arrays, read_episode_metadata
from latentcbf.data.spec_inference import RobotConfig
from world_model.spec import ActionKind

STATE_KEY, BASE_ACTION_KEY = "observations/qpos", "base_action"
RATE_ATTRIBUTES = ("fps", "frame_rate", "control_freq")


def detect_format(path: Path) -> bool:
    """Return whether `path` is an HDF5 file with the group `observations`, or a directory of such files."""
    import h5py

    first_path = next(filter(h5py.is_hdf5, _list_files(path).values()), None)
    if first_path is None:
        return False
    with wrap_read_errors(first_path), h5py.File(first_path, "r") as file:
        return isinstance(file.get("observations"), h5py.Group)


@contextmanager
def read_dataset(path: Path, config: RobotConfig) -> Iterator[Dataset]:
    """Open the file `path`, or every HDF5 file below it. The frames of one episode are readable at a time."""
    import h5py

    files = _list_files(path)
    skipped = {name: f"{file} is not downloaded" for name, file in files.items() if not is_downloaded(file)}
    names = [name for name in files if name not in skipped]
    with ExitStack() as open_files:

        @lru_cache(1)
        def read_columns(index: int) -> Columns:
            open_files.close()
            with wrap_read_errors(files[names[index]]):
                file = open_files.enter_context(h5py.File(files[names[index]], "r"))
                # The recorder passes RGB arrays to cv2.imencode, which expects BGR.
                columns = read_arrays(file, is_recursive=True, is_bgr=True)
                columns.pop("compress_len", None)  # a decoder ignores the padding after the end of an image
                # Vectors stay readable after the file is closed.
                columns |= {key: column[:] for key, column in columns.items() if len(column.shape) <= 2}
                return columns | read_episode_metadata(file, max((x.shape[0] for x in columns.values()), default=0))

        def has_base_motion(index: int) -> bool:
            columns = read_columns(index)
            return BASE_ACTION_KEY in columns and columns[BASE_ACTION_KEY][:].any()

        first_columns = read_columns(0)
        shapes = {key: column.shape for key, column in first_columns.items()}
        rates = (first_columns.get(f"episode_metadata/{key}") for key in RATE_ATTRIBUTES)
        control_rate = next((float(rate[0]) for rate in rates if rate is not None), None)
        kinds: dict[str, tuple[ActionKind, ...]] = {BASE_ACTION_KEY: ("velocity",)}
        if shapes.get("action") == shapes.get(STATE_KEY):  # the joint positions of the leader arms
            kinds["action"] = ("target",)
        is_mobile = BASE_ACTION_KEY in shapes and any(map(has_base_motion, range(len(names))))
        yield Dataset(
            "ALOHA HDF5",
            names,
            read_columns,
            (STATE_KEY,),
            control_rate=control_rate,
            action_keys=("action", BASE_ACTION_KEY) if is_mobile else (),
            action_kinds=kinds,
            list_keys=read_columns,
            skipped=skipped,
            listed_names=[*files],
        )


def _list_files(path: Path) -> dict[str, Path]:
    """Return the file `path`, or the HDF5 files below the directory `path`, by episode name."""
    return name_episode_paths(path, [path] if path.is_file() else [*path.rglob("*.hdf5"), *path.rglob("*.h5")])
