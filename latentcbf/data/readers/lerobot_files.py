"""Find the files of each episode of a LeRobot dataset. The files take precedence over the metadata."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from latentcbf.data.readers.dataset import is_downloaded, wrap_read_errors
from latentcbf.errors import DataError

VIDEO_SUFFIXES = (".mp4", ".mkv", ".webm", ".mov", ".avi")
CAMERA_PREFIX = re.compile(r"^observation\.(images\.)?")


@dataclass(frozen=True)
class EpisodeFiles:
    """The `metadata` of an episode, and the paths of its rows and of each camera's video, which need not exist."""

    metadata: dict
    data_path: Path
    video_paths: dict[str, Path]


class LeRobotFiles:
    """The dataset in `directory`. In v2 each episode has its own files; in v3 episodes share numbered files."""

    def __init__(self, directory: Path) -> None:
        self.directory, info_path = directory, directory / "meta" / "info.json"
        with wrap_read_errors(info_path):
            self.info = json.loads(info_path.read_text("utf-8-sig"))
            self.version, self.features = str(self.info.get("codebase_version")), self.info.get("features")
        if not self.version.lstrip("v").startswith(("2", "3")):
            raise DataError(f"{info_path}: codebase_version must be v2 or v3, got {self.version}")
        if not (isinstance(self.features, dict) and all(isinstance(x, dict) for x in self.features.values())):
            raise DataError(f"{info_path}: features must describe each column, got {str(self.features)[:80]}")
        if not (isinstance(rate := self.info.get("fps"), int | float | None) and (rate is None or 0 < rate < 1e6)):
            raise DataError(f"{info_path}: fps must be a positive number, got {rate!r}")
        self._metadata_paths = sorted(filter(is_downloaded, directory.glob("meta/episodes/*/*.parquet")))
        has_list = (directory / "meta" / "episodes.jsonl").exists()
        self.shares_files = bool(self._metadata_paths) and ("3" in self.version[:2] or not has_list)
        if not self.shares_files and any(directory.glob("data/*/file-*.parquet")):
            raise DataError(f"{directory} must have meta/episodes/*/*.parquet for its shared files, got none")

    def list_episodes(self, video_keys: list[str]) -> dict[int, EpisodeFiles]:
        """Return the files of each episode that the metadata lists or that has its own data file, by index."""
        episodes = {}
        for index, metadata in sorted(self._read_metadata().items()):
            data_path = self._shared_data_paths.get(index) if self.shares_files else None
            video_paths = {key: self._find_file(index, metadata, key) for key in video_keys}
            episodes[index] = EpisodeFiles(metadata, data_path or self._find_file(index, metadata), video_paths)
        owners: dict[Path, tuple] = {}
        for index, episode in episodes.items():
            for key, path in {"data_path": episode.data_path, **episode.video_paths}.items():
                owner = (key,) if self.shares_files else (key, index)
                if owners.setdefault(path, owner) != owner and path.exists():
                    raise DataError(
                        f"{self.directory / 'meta' / 'info.json'}: data_path and video_path must give each camera and "
                        f"episode its own file, got {path} more than once"
                    )
        return episodes

    def _read_metadata(self) -> dict[int, dict]:
        import pyarrow.parquet as pq

        episodes: dict[int, dict] = {}
        if self.shares_files:
            for path in self._metadata_paths:
                with wrap_read_errors(path):
                    names = [name for name in pq.read_schema(path).names if not name.startswith("stats/")]
                    episodes |= {int(row["episode_index"]): row for row in pq.ParquetFile(path).read(names).to_pylist()}
            return episodes
        path = self.directory / "meta" / "episodes.jsonl"
        for line_number, line in enumerate(path.read_bytes().splitlines() if is_downloaded(path) else [], 1):
            with wrap_read_errors(f"{path}, line {line_number}"):
                episodes |= {int(row["episode_index"]): row for row in map(json.loads, [line] if line.strip() else [])}
        return {numbers[0]: {} for key, numbers in self._paths_by_number if key is None} | episodes

    def _find_file(self, index: int, metadata: dict, video_key: str | None = None) -> Path:
        """Return the path from the template in `info.json`; if that is absent, the file with the same numbers."""
        prefix, setting = (f"videos/{video_key}", "video_path") if video_key else ("data", "data_path")
        numbers = {key: metadata.get(f"{prefix}/{key}") for key in ("chunk_index", "file_index")}
        path = self.directory / prefix / f"episode_{index:06d}.{'mp4' if video_key else 'parquet'}"
        is_specific = False  # whether the template distinguishes the files
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            chunk = index // (self.info.get("chunks_size") or 1000)
            fields = {"episode_index": index, "episode_chunk": chunk, "chunk_index": chunk, "video_key": video_key}
            path = self.directory / self.info[setting].format(**fields | (numbers if self.shares_files else {}))
            required_fields = ["file_index" if self.shares_files else "episode_index", "video_key" if video_key else ""]
            is_specific = all(field in self.info[setting] for field in required_fields)
        camera = video_key and CAMERA_PREFIX.sub("", video_key)
        lookup_key = camera, (*numbers.values(),) if self.shares_files else (index,)
        return path if is_specific and path.exists() else self._paths_by_number.get(lookup_key, path)

    @cached_property
    def _paths_by_number(self) -> dict[tuple[str | None, tuple], Path]:
        """Each file that is unique for its camera (None for data) and its episode index, or chunk and file index."""
        cameras, entries = {CAMERA_PREFIX.sub("", key) for key in self.features}, []
        for path in self.directory.rglob("*"):
            parts = path.relative_to(self.directory).parts
            if path.suffix not in (".parquet", *VIDEO_SUFFIXES) or parts[0] == "meta" or parts[0].startswith("."):
                continue
            file_number = re.fullmatch(r"(?:(?:episode|file)[-_]?)?(\d+)", path.stem)
            chunk_number = re.search(r"chunk[-_]?(\d+)", "/".join(parts))
            camera = next((name for part in parts[:-1] if (name := CAMERA_PREFIX.sub("", part)) in cameras), None)
            if file_number and (camera is None) == (path.suffix == ".parquet"):
                numbers = int(chunk_number[1]) if chunk_number else 0, int(file_number[1])
                entries.append(((camera, numbers if self.shares_files else numbers[1:]), path))
        counts = Counter(key for key, _ in entries)
        return {key: path for key, path in entries if counts[key] == 1}

    @cached_property
    def _shared_data_paths(self) -> dict[int, Path]:
        """The v3 data file that has the rows of each episode, if exactly one has."""
        import pyarrow.parquet as pq

        entries = []
        for path in filter(is_downloaded, sorted(self.directory.glob("data/*/*.parquet"))):
            with wrap_read_errors(path):
                indices = pq.ParquetFile(path).read(["episode_index"])["episode_index"].unique().to_pylist()
            entries += [(index, path) for index in indices]
        counts = Counter(index for index, _ in entries)
        return {index: path for index, path in entries if counts[index] == 1}
