"""TensorBoard's event files as bytes, which a workdir stores like its other records.

The few fields in use are declared here: importing tensorboardX for them would import PyTorch where
that is installed, which takes seconds.
"""

import struct
import time
from collections.abc import Mapping
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, message_factory

_SCHEMA = {
    "Value": [(1, "tag", "string"), (2, "simple_value", "float")],
    "Summary": [(1, "value", "repeated Value")],
    "SessionLog": [(1, "status", "int32")],
    "Event": [
        (1, "wall_time", "double"),
        (2, "step", "int64"),
        (3, "file_version", "string"),
        (5, "summary", "Summary"),
        (7, "session_log", "SessionLog"),
    ],
}
"""Each message's fields, as (number, name, type)."""
_STARTED = 1


def _event_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="events")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, name, declared in fields:
            label, _, kind = declared.rpartition(" ")
            typed = {"type_name": kind} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            label = f"LABEL_{label.upper() or 'OPTIONAL'}"
            message.field.add(number=number, name=name, label=label, **typed)
    return message_factory.GetMessages([file])["Event"]


_Event = _event_class()


def file_name(earlier_starts: int) -> str:
    """The name of a new event file. TensorBoard reads a folder's files in the order of names."""
    return f"events.out.tfevents.{int(time.time())}.{earlier_starts:04d}"


def start(first_step: int) -> bytes:
    """A file's head. It hides what earlier starts of the run wrote from `first_step` on."""
    restart = _record(step=first_step, session_log={"status": _STARTED})
    return _record(file_version="brain.Event:2") + restart


def scalars(step: int, metrics: Mapping[str, float]) -> bytes:
    """The record of one step's metrics."""
    values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
    return _record(step=step, summary={"value": values})


def _record(**fields: Any) -> bytes:
    event = _Event(wall_time=time.time(), **fields).SerializeToString()
    return b"".join(part + _checksum(part) for part in (struct.pack("<Q", len(event)), event))


def _checksum(data: bytes) -> bytes:
    """A TFRecord's checksum: a CRC, rotated and offset."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
