"""Predict classes, probabilities or embeddings for images, and write them as CSV."""

from imtrain.system.startup import reduce_gc

if __name__ == "__main__":
    reduce_gc()

import argparse
import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from imtrain.classifier import FREE_THE_GPU, Classifier, Ensemble
from imtrain.data.readers.folders import Tree
from imtrain.data.readers.lists import ImageFinder
from imtrain.data.readers.split import Split, class_key, is_number
from imtrain.data.readers.tables import read_table
from imtrain.data.readers.unlabelled import find_images
from imtrain.results.run_dir import check_predictions_file, remember_predictions_file
from imtrain.system.devices import explain_out_of_memory, on_device
from imtrain.system.errors import UserError, exit_now, join_first_few, run_command
from imtrain.system.files import atomic_write, csv_text
from imtrain.tasks import (
    DEFAULT_THRESHOLD,
    MULTI_LABEL,
    SINGLE_LABEL,
    PredictionColumns,
    Rows,
    probability_columns,
    top_k_columns,
)


class SampleSubmission(NamedTuple):
    """A competition's example file, whose ids and columns say what to write."""

    file: Path
    header: list[str]
    """The first column holds the ids."""
    ids: list[str]
    images: Split
    example_values: set[str]
    """The values in the second column."""


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m imtrain.predict", description=__doc__, allow_abbrev=False)
    add, add_output = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a file such as best.pth, or the folder of a run or cross-validation")
    add("paths", metavar="PATH", nargs="+", help="an image, or a folder to search recursively")
    add("--ensemble", metavar="CHECKPOINT", nargs="+", action="extend", default=[], help="more checkpoints to average")
    add("--mirror", action="store_true", help="average the predictions for each image and its horizontal flip")
    add_output("--topk", type=int, metavar="K", help="write the K most probable classes")
    add_output("--per_class", action="store_true", help="write a column of probabilities for each class")
    add_output("--embeddings", action="store_true", help="write the input of the model's head")
    add_output(
        "--threshold", type=float, help=f"multi-label: write the classes above this (default: {DEFAULT_THRESHOLD})"
    )
    add("--ids", action="store_true", help="identify each image by its file name, without folder and extension")
    add("--like", type=Path, metavar="SAMPLE.csv", help="use the rows and columns of this sample submission")
    add("--output", type=Path, metavar="FILE.csv", help="file to write (default: standard output)")
    add("--arch", action="append", default=[], help="file.py:Name, for a model from a Python file; can be repeated")
    args = parser.parse_args(argv)
    if args.topk is not None and args.topk < 1:
        raise UserError("--topk must be 1 or more.")
    if args.threshold is not None and not 0 < args.threshold < 1:
        raise UserError("--threshold must be between 0 and 1.")
    if args.output and args.output.suffix.lower() != ".csv":
        raise UserError(f"--output {args.output} is not the name of a CSV file. End it with .csv.")
    if args.like and (args.ids or args.topk or args.embeddings):
        raise UserError("--like decides the ids and the columns. Remove --ids, --topk and --embeddings.")
    if args.like and not (len(args.paths) == 1 and os.path.isdir(args.paths[0])):
        raise UserError("--like needs the folder of the test images as the only PATH.")
    return args


def _read_sample(file: Path, folder: Path) -> SampleSubmission:
    finder = ImageFinder(Tree(folder), folder)
    table = read_table(file, lambda cell: bool(finder.find(cell, ".")), keep_words_apart=True, multi_label=False)
    if table is None or len(table.header) < 2:
        raise UserError(f"{file} must have a header, and start each row with an image in {folder}. Check both paths.")
    ids, paths = list(map(str, table.columns[0])), []
    for row, cell in enumerate(ids):
        if len(found := finder.find(cell, ".", "test")) != 1:
            problem = f"may be {' or '.join(found[:3])}" if found else f"is not an image in {folder}"
            raise table.error(row, f"{cell} {problem}. Pass the folder of the test images.")
        paths.append(os.path.join(folder, found[0]))
    images = Split.of("", paths, [""] * len(paths))
    return SampleSubmission(file, table.header, ids, images, set(map(str, table.columns[1])))


def _columns_like(sample: SampleSubmission, model: Ensemble, args: argparse.Namespace) -> PredictionColumns:
    header, classes = sample.header[1:], model.classes
    class_index = {class_key(name): index for index, name in enumerate(classes)}
    if all(class_key(name) in class_index for name in header):
        return probability_columns(header, [class_index[class_key(name)] for name in header])
    has_fractions = any(is_number(cell) and not cell.lstrip("-").isdecimal() for cell in sample.example_values)
    if len(header) == 1 and not (args.per_class or has_fractions):
        # The label 007 in a table was read as the class 7, so pad it again.
        width = max((len(cell) for cell in sample.example_values if re.fullmatch(r"0\d+", cell)), default=0)
        padded = [name.zfill(width) if name.isdecimal() else name for name in classes]
        return model.task.label_column(header[0], padded, args.threshold)
    if len(header) == 1 and len(classes) == 2 and model.task is SINGLE_LABEL:
        named = [index for name, index in class_index.items() if name in re.split(r"[\W_]", header[0].casefold())]
        positive = named[0] if len(named) == 1 else 1
        print(f"{header[0]} is the probability of {classes[positive]}.", file=sys.stderr)
        return probability_columns(header, [positive])
    raise UserError(
        f"the columns of {sample.file} ({join_first_few(header)}) are neither one label nor the model's classes "
        f"({join_first_few(classes)}). Rename them, or use --ids and --per_class instead of --like."
    )


def _choose_columns(args: argparse.Namespace, model: Ensemble, sample: SampleSubmission | None) -> PredictionColumns:
    if args.threshold and model.task is not MULTI_LABEL:
        raise UserError("--threshold is for a model that was trained with --multi_label. Remove the flag.")
    if sample:
        return _columns_like(sample, model, args)
    if args.embeddings:
        if len(model.members) > 1:
            raise UserError("the embeddings of different models cannot be averaged. Pass one checkpoint.")
        header = [f"feature_{number}" for number in range(model.members[0].embedding_width())]
        return PredictionColumns(header, lambda values: [[float(f"{x:.7g}") for x in row] for row in values.tolist()])
    if args.per_class:
        return probability_columns(model.classes, range(len(model.classes)))
    if args.topk:
        return top_k_columns(model.classes, args.topk)
    return model.task.default_columns(model.classes, args.threshold)


def _file_stems(images: Split) -> list[str]:
    ids = [Path(name).stem for name in images.names]
    repeated, times = Counter(ids).most_common(1)[0]
    if times > 1:
        raise UserError(f"{times} images have the id {repeated}. Remove --ids, or pass only one of their folders.")
    return ids


def _rows(args: argparse.Namespace, failures: dict[str, str]) -> Iterator[Rows]:
    """Yield the header, and then the rows of one batch at a time. Unreadable files are added to `failures`."""
    sample = _read_sample(args.like.absolute(), Path(args.paths[0]).absolute()) if args.like else None
    images = sample.images if sample else find_images(args.paths)
    ids = sample.ids if sample else _file_stems(images) if args.ids else images.names
    model = Ensemble([args.checkpoint, *args.ensemble], args.arch)
    compute = Classifier.embeddings if args.embeddings else Classifier.probabilities
    with on_device(model.device), explain_out_of_memory(FREE_THE_GPU):
        columns = _choose_columns(args, model, sample)
        yield [[sample.header[0] if sample else "id" if args.ids else "path", *columns.header]]
        for indices, values, unreadable in model.batches(images, compute, args.mirror):
            failures |= unreadable
            if len(indices):
                yield [[ids[index], *cells] for index, cells in zip(indices, columns.cells(values), strict=True)]


def main(argv: list[str]) -> None:
    args = parse_arguments(argv)
    if args.output:
        inputs = {"--like": [args.like], "PATH": args.paths, "CHECKPOINT": [args.checkpoint, *args.ensemble]}
        check_predictions_file(args.output, inputs)
    failures: dict[str, str] = {}
    with atomic_write(args.output) if args.output else contextlib.nullcontext(sys.stdout.buffer) as output:
        for rows in _rows(args, failures):
            try:
                output.write(csv_text(rows, keep_ids=bool(args.like)).encode(errors="surrogateescape"))
            except BrokenPipeError:  # The reader, such as `head`, has exited.
                exit_now(1)
    if args.output:
        remember_predictions_file(args.output)
    for path, reason in failures.items():
        print(f"Cannot read {path}: {reason}", file=sys.stderr)
    if failures:
        raise UserError(f"{len(failures)} of the files cannot be read and have no row. Fix or remove them.")


if __name__ == "__main__":
    run_command(main)
