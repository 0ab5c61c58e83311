"""Read shards, which store a label with each image: WebDataset tars, and Hugging Face's Parquet and Arrow files."""

import contextlib
import dataclasses
import itertools
import json
import posixpath
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from imtrain.config.options import Options
from imtrain.data.readers.archives import COLUMNAR_SUFFIXES, Archives, ByteRange, Member, Scan, open_archive, tar_files
from imtrain.data.readers.folders import is_image_name
from imtrain.data.readers.index import IndexEntry
from imtrain.data.readers.labels import (
    BOOLEAN_SPLIT_HEADER,
    SPLIT_HEADER,
    NoLabelsError,
    choose_columns,
    is_label_header,
    normal_label,
    read_labels,
    table_cache_key,
)
from imtrain.data.readers.lists import build_listing
from imtrain.data.readers.split import Split, split_of
from imtrain.data.readers.tables import Cell, header_key, read_text, table_from_records, to_cell
from imtrain.system.errors import UserError, join_first_few

TIMM_INFO_FILES = ("_info.json", "info.json")
ROWS_PER_BATCH = 64


class _Sample(NamedTuple):
    """The files of a WebDataset tar that share a key."""

    key: str
    images: dict[str, tuple[str, ByteRange | bytes]]
    """Each image's name and content, by its extension."""
    fields: dict[str, Cell]


def _key_and_extension(name: str) -> tuple[str, str]:
    """Split a path at the first dot of its file name, as WebDataset does."""
    folder, slash, file_name = name.rpartition("/")
    key, _, extension = file_name.partition(".")
    return folder + slash + key, extension


def _samples(stream: IO[bytes], file: Path) -> Iterator[_Sample]:
    files = tar_files(stream, file, with_fields=True)
    for key, sample_files in itertools.groupby(files, lambda each: _key_and_extension(each[0])[0]):
        sample = _Sample(key, {}, {})
        for name, content in sample_files:
            extension = _key_and_extension(name)[1]
            if is_image_name(name) or not isinstance(content, bytes):
                sample.images[extension] = name, content
            elif extension.endswith("json") and content.lstrip().startswith(b"{"):
                sample.fields.update({field: to_cell(value) for field, value in json.loads(content).items()})
            else:
                sample.fields[extension] = content.decode(errors="replace").strip()
        if sample.images:
            yield sample


def _webdataset_members(stream: IO[bytes], file: Path, opt: Options) -> Iterator[Member]:
    for key, images, fields in _samples(stream, file):
        chosen = [images[extension] for extension in images if opt.image_column in (None, extension)]
        if len(chosen) != 1:
            raise UserError(
                f"{key} in {file} has the images {join_first_few(list(images))}. Choose with --image_column."
            )
        yield Member(*chosen[0], fields)


class _ColumnarFile:
    """A Parquet or Arrow file. `class_names` has the names of each ClassLabel column."""

    def __init__(self, stream: IO[bytes], file: Path) -> None:
        import pyarrow.ipc
        import pyarrow.parquet

        if file.suffix.lower() == ".arrow":
            self.batches = pyarrow.ipc.open_stream(stream)
            self.schema = self.batches.schema
        else:
            parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            self.schema, self.batches = parquet.schema_arrow, parquet.iter_batches(ROWS_PER_BATCH, use_threads=False)
        types = {field.name: str(field.type) for field in self.schema}
        self.image_columns = [
            n for n, kind in types.items() if kind.endswith("binary") or kind.startswith("struct<bytes:")
        ]

    @property
    def class_names(self) -> dict[str, list[str]]:
        metadata = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
        found = {}
        for name, feature in metadata.get("info", {}).get("features", {}).items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # It may be a list.
            if item.get("_type") == "ClassLabel" and item.get("names"):
                found[name] = item["names"]
        return found


def _columnar_members(stream: IO[bytes], file: Path, opt: Options) -> Iterator[Member]:
    table = _ColumnarFile(stream, file)
    images, class_names, columns = table.image_columns, table.class_names, table.schema.names
    chosen = [name for name in images if opt.image_column in (None, name, str(columns.index(name) + 1))]
    if len(chosen) != 1:
        raise UserError(f"{file} has images in the columns {', '.join(images)}. Choose with --image_column.")
    # A ClassLabel column is the label, whatever it is called.
    if class_names and not opt.label_column and not any(is_label_header(header_key(name)) for name in class_names):
        columns = [name for name in columns if name in (*class_names, opt.split_column, opt.group_column, "split")]

    def cell(column: str, value: Any) -> Cell:
        if column not in class_names or value is None:
            return "" if column in images else to_cell(value)
        return tuple(class_names[column][n] for n in (value if isinstance(value, list) else [value]) if n >= 0)

    for number, row in enumerate(row for batch in table.batches for row in batch.to_pylist()):
        image = row[chosen[0]] if isinstance(row[chosen[0]], dict) else {"bytes": row[chosen[0]]}
        if image["bytes"] is None and image.get("path"):
            raise UserError(f"{file} has only image paths. Save it with the images embedded, or use --train_list.")
        name = f"{number:08d}" + (f"-{posixpath.basename(image['path'])}" if image.get("path") else "")
        yield Member(name, image["bytes"] or b"", {column: cell(column, row[column]) for column in columns})


def _needed_fields(fields: dict[str, Cell], opt: Options) -> dict[str, Cell]:
    """Once the label field is known, drop fields such as captions and URLs, which would use most of the memory."""
    keys = {name: header_key(name) for name in fields}
    wanted = {header_key(name) for name in (*(opt.label_column or []), opt.split_column, opt.group_column) if name}
    if not (wanted <= set(keys.values()) and (opt.label_column or any(map(is_label_header, keys.values())))):
        return fields

    def is_needed(key: str) -> bool:
        is_split = SPLIT_HEADER.fullmatch(key) or BOOLEAN_SPLIT_HEADER.fullmatch(key)
        return key in wanted or is_label_header(key) or bool(is_split)

    return {name: value for name, value in fields.items() if is_needed(keys[name])}


def _shard_members(stream: IO[bytes], file: Path, opt: Options) -> Iterator[Member]:
    read = _columnar_members if file.suffix.lower() in COLUMNAR_SUFFIXES else _webdataset_members
    return (Member(name, image, _needed_fields(fields, opt)) for name, image, fields in read(stream, file, opt))


def _is_shard(file: Path, opt: Options) -> bool:
    """Whether a Parquet or Arrow file contains images, or the first image of a tar has a label."""
    with open_archive(file) as stream:
        if file.suffix.lower() in COLUMNAR_SUFFIXES:
            return bool(_ColumnarFile(stream, file).image_columns)
        fields = next((sample.fields for sample in _samples(stream, file)), {})
        return any(opt.label_column or is_label_header(header_key(name)) for name in fields)


def find_shards(archives: list[Path], opt: Options) -> list[Path]:
    """The archives that are shards. Only the first tar of each split is opened, and it decides for all tars."""
    shards = [file for file in archives if file.suffix.lower() in COLUMNAR_SUFFIXES and _is_shard(file, opt)]
    tars = [file for file in archives if file.suffix.lower() not in (*COLUMNAR_SUFFIXES, ".zip")]
    first_tars = {split_of(f"{file.parent.name} {file.name}"): file for file in reversed(tars)}
    return shards + tars if any(_is_shard(file, opt) for file in first_tars.values()) else shards


def _read_timm_info(root: Path) -> dict[Path, str | None]:
    """The split of each shard, according to timm's info file."""
    for file in filter(Path.exists, (root / name for name in TIMM_INFO_FILES)):
        with contextlib.suppress(
            ValueError, LookupError, TypeError, AttributeError
        ):  # Another tool may have written it.
            splits = json.loads(read_text(file))["splits"]
            return {root / name: split_of(split) for split, info in splits.items() for name in info["filenames"]}
    return {}


def shards_by_split(shards: list[Path], root: Path) -> dict[str, list[Path]]:
    """Group shards by timm's info file, their names or their folders' names. The default is the training split."""
    declared = _read_timm_info(root)
    found: dict[str | None, list[Path]] = {}
    for file in shards:
        names = file.relative_to(root).parts[::-1] or [file.name]
        found.setdefault(declared.get(file) or next(filter(None, map(split_of, names)), None), []).append(file)
    if "train" in found and None in found:
        raise UserError(
            f"{found[None][0]} belongs to no split. Skip it with --exclude, or pass it as --val_dir or --test_dir."
        )
    for files in found.values():
        folders: dict[str, Path] = {}
        for file in files:
            other = folders.setdefault(file.name, file.parent)
            if re.sub(r"\d", "", str(other)) != re.sub(r"\d", "", str(file.parent)):
                raise UserError(f"{other} and {file.parent} look like two data sets. Pass one of them as --data_dir.")
    return {split or "train": files for split, files in found.items()}


def _declared_classes(file: Path, column: str) -> list[str]:
    if file.suffix.lower() not in COLUMNAR_SUFFIXES:
        return []
    with open_archive(file) as stream:
        return list(dict.fromkeys(map(normal_label, _ColumnarFile(stream, file).class_names.get(column, []))))


def _index_shards(scan: Scan, files: list[Path], opt: Options, split: str) -> IndexEntry:
    """Read the members' fields as a table of labels."""
    first = files[0]
    table = table_from_records(first if len(files) == 1 else first.parent, scan.fields, scan.names.__getitem__)
    if not scan.names or not (columns := choose_columns(table, opt, None)).labels:
        raise NoLabelsError(f"{first} has no labelled images. Check --label_column.")
    labels, declared = read_labels(table, columns.labels, opt), _declared_classes(first, table.name(columns.labels[0]))
    if not {name for each in set(labels) for name in each} <= set(declared):  # The files declare different classes.
        declared = []
    listing = build_listing(table, columns, scan.names, labels, opt, split, declared)
    rows = {name: row for row, name in enumerate(scan.names)}
    if len(rows) < len(scan.names):
        raise UserError(f"{table.file} has several images with the same key. Write the shards with unique keys.")
    locations = scan.locations[np.array([rows[name] for name in listing.names])]
    return listing._replace(arrays={**listing.arrays, "locations": locations}).to_entry()


def read_shards(files: list[Path], root: Path, opt: Options, split: str) -> dict[str, Split]:
    """Read the splits in a set of shards. Without a split field, all images belong to `split`."""
    archives = Archives(files, root, partial(_shard_members, opt=opt), copy_key=repr([True, opt.image_column]))
    entry = archives.index(lambda scan: _index_shards(scan, files, opt, split), f"{split} {table_cache_key(opt)}")
    images = dataclasses.replace(entry.to_split(root), read_row=archives.records(entry).read)
    return images.divide(entry.arrays["splits"])
