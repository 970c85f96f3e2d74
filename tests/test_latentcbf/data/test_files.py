"""Atomic file writes."""

import pytest

from latentcbf.data.files import atomic_write


def test_interrupted_write_preserves_the_existing_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half of the n")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
