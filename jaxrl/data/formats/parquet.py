"""Parquet, in batches, so that a large row group need not fit in memory."""

import marshal
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from jaxrl.data.formats.record import MAX_ROW_BYTES, Record, too_large
from jaxrl.data.values import plain
from jaxrl.errors import InputError
from jaxrl.tokenization.limits import MAX_DEPTH, TOO_DEEP

_BATCH_BYTES = 2**22
_BATCH_ROWS = 1024
_VALUE_BYTES = 5
"""What a number takes in a row, however well Parquet has packed it."""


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
    for column in table.schema_arrow:
        if _depth(column.type) >= MAX_DEPTH:
            raise InputError(f"{name}: the column {column.name} {TOO_DEEP}.")
    rows_before = 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        values_count = sum(group.column(at).num_values for at in range(group.num_columns))
        row_bytes = max(group.total_byte_size, _VALUE_BYTES * values_count) // max(
            1, group.num_rows
        )
        if row_bytes > MAX_ROW_BYTES:
            others = f" or one of the next {group.num_rows - 1}" if group.num_rows > 1 else ""
            raise too_large(f"{name}, row {rows_before + 1}{others}")
        batch_rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + row_bytes))
        for batch in table.iter_batches(batch_rows, [index], use_threads=False):
            _check_sizes(batch, name, rows_before)
            rows_before += batch.num_rows
            names = batch.schema.names
            columns = map(_values, batch.columns)
            for values in zip(*columns, strict=True):
                yield dict(zip(names, values, strict=True))


def _depth(kind: Any) -> int:
    depth = 0
    kinds = [kind]
    while kinds := [kind.field(at).type for kind in kinds for at in range(kind.num_fields)]:
        depth += 1
    return depth


def _check_sizes(batch: Any, name: str, rows_before: int) -> None:
    """Refuse a row that is far too large before Python's copies of it are made."""
    surely_over = 2 * MAX_ROW_BYTES  # Arrow's numbers are wider than those that the limit counts.
    if batch.nbytes <= surely_over:
        return
    # A slice of a column of categories counts all of them.
    columns = [column for column in batch.columns if not pa.types.is_dictionary(column.type)]
    for at in range(batch.num_rows):
        if sum(column.slice(at, 1).nbytes for column in columns) > surely_over:
            raise too_large(f"{name}, row {rows_before + at + 1}")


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
