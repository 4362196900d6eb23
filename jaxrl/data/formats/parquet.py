"""Parquet, in batches, so that a large row group need not fit in memory."""

import marshal
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from jaxrl.data.formats.record import MAX_ROW_BYTES, Record, too_large
from jaxrl.data.values import plain
from jaxrl.errors import InputError

_BATCH_BYTES = 2**22
_BATCH_ROWS = 1024


def read_parquet(file: IO[bytes], name: str) -> Iterator[Record]:
    try:
        for number, row in enumerate(_rows(file, name), start=1):
            data = marshal.dumps(row)
            if len(data) > MAX_ROW_BYTES:
                raise too_large(f"{name}, row {number}")
            yield number, data
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {name} as Parquet: {error}") from error


def _rows(file: IO[bytes], name: str) -> Iterator[dict[str, Any]]:
    table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    rows_before = 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        row_bytes = group.total_byte_size // max(1, group.num_rows)
        if row_bytes > MAX_ROW_BYTES:
            others = f" or one of the next {group.num_rows - 1}" if group.num_rows > 1 else ""
            raise too_large(f"{name}, row {rows_before + 1}{others}")
        batch_rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + row_bytes))
        for batch in table.iter_batches(batch_rows, [index], use_threads=False):
            names = batch.schema.names
            columns = map(_values, batch.columns)
            for values in zip(*columns, strict=True):
                yield dict(zip(names, values, strict=True))
        rows_before += group.num_rows


def _values(column: Any) -> list[Any]:
    """A column's values in JSON's types.

    They pass through text, so that a float32 0.1 stays 0.1 and a time keeps its nanoseconds.
    """
    kind = column.type
    if _is_plain(kind):
        return column.to_pylist()
    for float32_as in (pa.string(), pa.float64()):
        column = column.cast(_readable(kind, float32_as))
    return plain(column.to_pylist())


def _is_plain(kind: Any) -> bool:
    if pa.types.is_struct(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return all(_is_plain(kind.field(i).type) for i in range(kind.num_fields))
    simple = (pa.null(), pa.bool_(), pa.float64(), pa.string(), pa.large_string())
    return kind in simple or pa.types.is_integer(kind)


def _readable(kind: Any, float32_as: Any) -> Any:
    """The type `kind`, with times as text and each float32 as `float32_as`."""

    def child(field: Any) -> Any:
        return field.with_type(_readable(field.type, float32_as))

    if pa.types.is_struct(kind):
        return pa.struct(map(child, kind))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(child(kind.value_field))
    if pa.types.is_float32(kind):
        return float32_as
    return pa.string() if pa.types.is_temporal(kind) else kind
