"""Convert the arrays and attributes of an HDF5 group to columns."""

from typing import TYPE_CHECKING, Any

import numpy as np

from latentcbf.data.readers.dataset import create_metadata_columns
from latentcbf.data.readers.images import IMAGE_SIGNATURES, create_image_column, decode_image

if TYPE_CHECKING:
    import h5py


def read_arrays(group: "h5py.Group", is_recursive: bool = False, is_bgr: bool = False) -> dict[str, Any]:
    """Return the arrays of `group` by path. An array of encoded images becomes a column of frames with `is_bgr`."""
    import h5py

    columns: dict[str, Any] = {}
    for key, member in group.items():
        if isinstance(member, h5py.Group) and is_recursive:
            columns |= {f"{key}/{path}": column for path, column in read_arrays(member, True, is_bgr).items()}
        elif isinstance(member, h5py.Dataset) and member.shape:
            columns[key] = _create_encoded_column(member, is_bgr) if _has_encoded_images(member) else member
    return columns


def read_episode_metadata(group: "h5py.Group", row_count: int) -> dict[str, np.ndarray]:
    """Return a column (`row_count`,) for each attribute of `group`, and for each of its arrays with one value."""
    import h5py

    scalars = {
        key: member[()] for key, member in group.items() if isinstance(member, h5py.Dataset) and member.size == 1
    }
    return create_metadata_columns({**group.attrs, **scalars}, row_count)


def _has_encoded_images(array: "h5py.Dataset") -> bool:
    """Return whether each row is an image file: zero-padded uint8, a byte string, or a variable-length array."""
    is_buffer = (array.ndim == 2 and array.dtype == np.uint8) or (array.ndim == 1 and array.dtype.kind in "OSV")
    return is_buffer and len(array) > 0 and bytes(array[0]).startswith(IMAGE_SIGNATURES)


def _create_encoded_column(array: "h5py.Dataset", is_bgr: bool) -> Any:
    location = f"{array.name} in {array.file.filename}"
    return create_image_column(lambda row: decode_image(bytes(array[row])), len(array), location, is_bgr)
