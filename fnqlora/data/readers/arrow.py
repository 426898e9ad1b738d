"""Parquet files and `datasets.Dataset`s, as the rows that they were made from."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fnqlora.data.readers.common import CHUNK, PlacedRows, ReadOptions, open_bytes
from fnqlora.data.rows import JSON
from fnqlora.errors import UserError

_BATCH_BYTES = 2**22


def read(path: Path, options: ReadOptions) -> PlacedRows:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            # By default it keeps every byte that it has read, and reads a whole group of rows at once.
            table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=CHUNK)
            if twice := [name for name in table.schema_arrow.names if table.schema_arrow.names.count(name) > 1]:
                raise UserError(f"{path} has the column {twice[0]!r} twice. Rename one.")
            stored = (row for batch in table.iter_batches(batch_size=_batch_size(table)) for row in batch.to_pylist())
            yield from _rows(stored, table.schema_arrow, json_is_text=True)
    except (pyarrow.ArrowException, json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from None


def _batch_size(table: Any) -> int:
    """Rows that hold images are large."""
    groups = [table.metadata.row_group(index) for index in range(table.metadata.num_row_groups)]
    largest = max((group.total_byte_size / max(1, group.num_rows) for group in groups), default=0)
    return int(np.clip(_BATCH_BYTES / max(1, largest), 1, 1024))


def read_dataset(dataset: Any, options: ReadOptions) -> PlacedRows:
    """The library would decode its images, and fetch those that are URLs."""
    if "Image(" in repr(dataset.features) and getattr(dataset, "format", {}).get("type") != "custom":
        stored = (row for batch in dataset.with_format("arrow").iter(16) for row in batch.to_pylist())
        return _rows(stored, dataset.features.arrow_schema, json_is_text=True)
    if getattr(dataset, "format", {}).get("type") not in (None, "custom"):  # A transform stays, and tensors do not.
        dataset = dataset.with_format(None, dataset.format["columns"], dataset.format["output_all_columns"])
    return _rows(dataset, dataset.features.arrow_schema, json_is_text=False)


def _rows(stored: Iterable[Mapping[str, Any]], schema: Any, json_is_text: bool) -> PlacedRows:
    """Class labels are read by name."""
    import pyarrow.types as kinds

    def restore(value: Any, kind: Any) -> Any:
        if value is None or kind is None:
            return value
        if getattr(kind, "extension_name", None) == "arrow.json":
            return JSON.decode(value) if json_is_text else value
        if kinds.is_map(kind):
            return {key: restore(item, kind.item_type) for key, item in dict(value).items()}
        if isinstance(value, dict) and kinds.is_struct(kind):  # Arrow gives each the keys of all the others, as nulls.
            inner = {field.name: field.type for field in kind}
            return {key: restore(item, inner.get(key)) for key, item in value.items() if item is not None}
        if isinstance(value, list) and hasattr(kind, "value_type") and not kinds.is_integer(kind.value_type):
            return [restore(item, kind.value_type) for item in value]
        return float(str(np.float32(value))) if isinstance(value, float) and kinds.is_float32(kind) else value

    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    labels = {
        name: dict(enumerate(feature["names"]))
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    columns = {field.name: field.type for field in schema}
    for number, row in enumerate(stored, 1):
        named = {
            name: labels[name].get(int(x)) for name, x in row.items() if name in labels and hasattr(x, "__index__")
        }
        yield f"row {number}", {name: restore(value, columns.get(name)) for name, value in row.items()} | named
