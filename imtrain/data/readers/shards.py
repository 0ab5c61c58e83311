"""Shards, in which each image has its label with it: WebDataset's tars, and Hugging Face's image sets."""

import contextlib
import dataclasses
import json
import re
from functools import partial
from pathlib import Path

import numpy as np

from imtrain.config.options import Options
from imtrain.data.readers.archives import COLUMNAR, Archives, Columnar, Scan, first_fields, opened
from imtrain.data.readers.index import Indexed, split_from_index
from imtrain.data.readers.labels import NoLabelsError, choose_columns, is_label_header, plain_label, read_tags
from imtrain.data.readers.lists import labelled_rows, parts_of
from imtrain.data.readers.split import Split, split_of
from imtrain.data.readers.tables import header_word, read_text, table_of_records
from imtrain.system.errors import UserError

TIMM_INFO = ("_info.json", "info.json")


def _is_labelled_tar(file: Path, opt: Options) -> bool:
    with opened(file) as stream:
        return any(opt.label_column or is_label_header(header_word(name)) for name in first_fields(stream, file))


def find_shards(archives: list[Path], opt: Options) -> list[Path]:
    """The first tar of each split tells what kind the tars are."""
    shards = []
    for file in (file for file in archives if file.suffix.lower() in COLUMNAR):
        with opened(file) as stream:
            shards += [file] if Columnar.of(stream, file).image_columns else []
    tars = [file for file in archives if file.suffix.lower() not in (*COLUMNAR, ".zip")]
    firsts = {split_of(f"{file.parent.name} {file.name}"): file for file in reversed(tars)}
    return shards + tars if any(_is_labelled_tar(file, opt) for file in firsts.values()) else shards


def _stated_by_timm(root: Path) -> dict[Path, str | None]:
    for file in (root / name for name in TIMM_INFO if (root / name).exists()):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # It is another tool's.
            splits = json.loads(read_text(file))["splits"]
            return {root / name: split_of(split) for split, about in splits.items() for name in about["filenames"]}
    return {}


def shards_by_split(shards: list[Path], root: Path) -> dict[str, list[Path]]:
    """By their names, or else their folders' names. Where none tells, they are all for training."""
    stated = _stated_by_timm(root)
    found: dict[str | None, list[Path]] = {}
    for file in shards:
        names = file.relative_to(root).parts[::-1] or [file.name]
        found.setdefault(stated.get(file) or next(filter(None, map(split_of, names)), None), []).append(file)
    if "train" in found and None in found:
        raise UserError(
            f"{found[None][0]} belongs to no split. Leave it out with --exclude, or give it as --val_dir or --test_dir."
        )
    for files in found.values():
        folders: dict[str, Path] = {}
        for file in files:
            other = folders.setdefault(file.name, file.parent)
            if re.sub(r"\d", "", str(other)) != re.sub(r"\d", "", str(file.parent)):
                raise UserError(f"{other} and {file.parent} may be two data sets. Give one of them as --data_dir.")
    return {split or "train": files for split, files in found.items()}


def _declared_classes(file: Path, column: str) -> list[str]:
    if file.suffix.lower() not in COLUMNAR:
        return []
    with opened(file) as stream:
        return list(dict.fromkeys(map(plain_label, Columnar.of(stream, file).class_names.get(column, []))))


def _labelled(scan: Scan, archives: Archives, split: str) -> Indexed:
    opt, first = archives.opt, archives.files[0]
    table = table_of_records(first if len(archives.files) == 1 else first.parent, scan.fields, scan.names.__getitem__)
    if not scan.names or not (columns := choose_columns(table, opt, None)).labels:
        raise NoLabelsError(f"{first} holds no labelled images. Check --label_column.")
    tags, declared = read_tags(table, columns.labels, opt), _declared_classes(first, table.name(columns.labels[0]))
    if not {name for each in set(tags) for name in each} <= set(declared):  # The files do not agree on them.
        declared = []
    listing = labelled_rows(table, columns, list(scan.names), tags, opt, split, declared)
    rows = {name: row for row, name in enumerate(scan.names)}
    if len(rows) < len(scan.names):
        raise UserError(f"{table.file} holds several images under one key. Write the shards with a key for each.")
    places = scan.places[np.array([rows[name] for name in listing.names])]
    return listing._replace(arrays={**listing.arrays, "places": places}).indexed()


def read_shards(files: list[Path], root: Path, opt: Options, split: str) -> dict[str, Split]:
    """As `read_list`."""
    archives = Archives(files, root, opt, are_shards=True)
    indexed = archives.index(partial(_labelled, archives=archives, split=split), split)
    whole = dataclasses.replace(
        split_from_index(root, indexed), read_row=archives.records(indexed.arrays["places"]).read
    )
    return parts_of(whole, indexed.arrays["splits"])
