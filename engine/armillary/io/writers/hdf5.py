"""HDF5 with a dataset for each column, which is the layout that RAIL's tables_io reads."""

from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

from armillary.io.readers.hdf5 import ORIGINAL_NAME
from armillary.io.table import element_type
from armillary.io.writers import OutputTable, flat_values, note
from armillary.io.writers.fixed_width import Slot, bounded_batches, plan_slots
from armillary.store.columns import mask_name

CHUNK_BYTES = 2**16


def write(table: OutputTable, path: Path) -> int:
    with h5py.File(path, "w", track_order=True) as file:
        return write_columns(table, file, {name: key_of(name) for name in table.schema.names})


def key_of(name: str) -> str:
    """Escape a column's name, since HDF5 would take [Fe/H] for a dataset in a group."""
    return "%2E" if name == "." else name.replace("%", "%25").replace("/", "%2F")


def write_columns(table: OutputTable, file: h5py.File, keys: Mapping[str, str]) -> int:
    """Stream each column into the dataset that `keys` names, and return the number of rows."""
    file.attrs["provenance"] = table.provenance
    types = {field.name: element_type(field.type) for field in table.schema}
    text = {name for name, type_ in types.items() if not _is_number(type_)}
    slots = {slot.field.name: slot for slot in plan_slots(table.having(text), unicode="utf-8")}
    datasets, masks = {}, {}
    for field in table.schema:
        name, key = field.name, keys[field.name]
        if name in text:
            dtype = h5py.string_dtype("utf-8", slots[name].element.itemsize)
        else:
            dtype = np.dtype(types[name].to_pandas_dtype())
        notes = {key: note(field, key) for key in ("unit", "description", "ucd")}
        if key_of(name) != name:
            notes[ORIGINAL_NAME] = name
        datasets[name] = _create(file, key, field, dtype)
        if name in table.masked and dtype.kind in "biu":
            masks[name] = _create(file, mask_name(key), field, np.dtype(bool))
            notes["mask"] = mask_name(key_of(name))
        datasets[name].attrs.update({kind: said for kind, said in notes.items() if said})
    n_rows = 0
    widest = max((slot.element.itemsize * slot.count for slot in slots.values()), default=1)
    for batch in bounded_batches(table, widest):
        for name, dataset in datasets.items():
            _append(dataset, _values(batch[name], slots.get(name), dataset.dtype))
        for name, mask in masks.items():
            _append(mask, flat_values(batch[name]).is_null().to_numpy(zero_copy_only=False))
        n_rows += batch.num_rows
    return n_rows


def _is_number(type_: pa.DataType) -> bool:
    return pa.types.is_floating(type_) or pa.types.is_integer(type_) or pa.types.is_boolean(type_)


def _create(file: h5py.File, key: str, field: pa.Field, dtype: np.dtype) -> h5py.Dataset:
    width = (field.type.list_size,) if pa.types.is_fixed_size_list(field.type) else ()
    rows = max(1, CHUNK_BYTES // (dtype.itemsize * int(np.prod(width))))
    # Without a cache of chunks, which each open dataset would otherwise keep.
    return file.create_dataset(
        key, (0, *width), dtype, maxshape=(None, *width), chunks=(rows, *width), rdcc_nbytes=1
    )


def _values(column: pa.Array, text: Slot | None, dtype: np.dtype) -> np.ndarray:
    if text:
        return text.pack(column).view(dtype)
    values = flat_values(column)
    if values.null_count and dtype.kind != "f":
        # A program that ignores the mask should not find a plausible number here.
        blank = dtype.kind != "b" and (np.iinfo(dtype).min or np.iinfo(dtype).max)
        values = values.fill_null(pa.scalar(blank, values.type))
    return values.to_numpy(zero_copy_only=False)


def _append(dataset: h5py.Dataset, values: np.ndarray) -> None:
    rows, start = values.reshape(-1, *dataset.shape[1:]), len(dataset)
    dataset.resize(start + len(rows), axis=0)
    dataset[start:] = rows
