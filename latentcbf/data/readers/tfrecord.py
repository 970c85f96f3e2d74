"""Read `tf.train.Example` records from TFRecord files with protobuf. TensorFlow is not required.

A record is its length (uint64), the length's checksum (uint32), its content, and the content's checksum (uint32).
"""

import struct
from functools import cache
from pathlib import Path
from typing import Any

from latentcbf.errors import DataError

HEADER, CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")


def list_record_offsets(path: Path) -> tuple[list[int], bool]:
    """Return the byte offset of each complete record in `path`, and whether the file ends within a record."""
    offsets, offset, file_size = [], 0, path.stat().st_size
    with path.open("rb", buffering=0) as file:
        while len(header := file.read(HEADER.size)) == HEADER.size:
            length, checksum = HEADER.unpack(header)
            _verify_checksum(header[:8], checksum, path, offset)
            if (end := offset + HEADER.size + length + CHECKSUM.size) > file_size:
                break
            offsets.append(offset)
            offset = file.seek(end)
    return offsets, offset != file_size


def read_example(path: Path, offset: int) -> dict[str, Any]:
    """Return the features of the record at `offset`, each a sequence of bytes, floats or integers."""
    with path.open("rb") as file:
        file.seek(offset)
        content = file.read(HEADER.unpack(file.read(HEADER.size))[0])
        _verify_checksum(content, CHECKSUM.unpack(file.read(CHECKSUM.size))[0], path, offset)
    entries = create_example_class().FromString(content).features.feature
    return {entry.key: values.value for entry in entries for _, values in entry.value.ListFields()}


def compute_checksum(content: bytes) -> int:
    """Return the masked CRC-32C that TFRecord stores for `content`."""
    import google_crc32c

    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@cache
def create_example_class() -> Any:
    """Return a message class with the wire format of `tf.train.Example`, in a private descriptor pool."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field_type = descriptor_pb2.FieldDescriptorProto
    fields_by_message: dict[str, list[tuple[str, Any, bool]]] = {  # name, type, and whether it is repeated
        "BytesList": [("value", field_type.TYPE_BYTES, True)],
        "FloatList": [("value", field_type.TYPE_FLOAT, True)],
        "Int64List": [("value", field_type.TYPE_INT64, True)],
        "Feature": [(f"{kind.lower()}_list", f"{kind}List", False) for kind in ("Bytes", "Float", "Int64")],
        "Entry": [("key", field_type.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in fields_by_message.items():
        message = file.message_type.add(name=message_name)
        for number, (name, kind, is_repeated) in enumerate(fields, 1):
            label = field_type.LABEL_REPEATED if is_repeated else field_type.LABEL_OPTIONAL
            options = {"type": field_type.TYPE_MESSAGE, "type_name": kind} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=name, number=number, label=label, **options)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _verify_checksum(content: bytes, checksum: int, path: Path, offset: int) -> None:
    if compute_checksum(content) != checksum:
        raise DataError(f"{path} is damaged or compressed: the record at byte {offset} must match its checksum")
