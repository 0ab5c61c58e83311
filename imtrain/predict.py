"""python -m imtrain.predict CHECKPOINT PATH...: class names, probabilities or embeddings for images, as CSV."""

from imtrain.system.startup import collect_rarely

if __name__ == "__main__":
    collect_rarely()

import argparse
import contextlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from imtrain.classifier import FREE_THE_GPU, Classifier
from imtrain.data.readers.split import Split
from imtrain.data.readers.unlabelled import images_below
from imtrain.ensemble import Ensemble
from imtrain.results import predictions
from imtrain.results.predictions import Cells, Form
from imtrain.results.run_dir import check_predictions, note_predictions
from imtrain.results.scores import THRESHOLD
from imtrain.results.submissions import Sample, read_sample
from imtrain.system.devices import explaining_out_of_memory, on_device
from imtrain.system.errors import UserError, exit_now, run_command
from imtrain.system.files import atomic_write, csv_text


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m imtrain.predict", description=__doc__, allow_abbrev=False)
    add, add_form = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("checkpoint", metavar="CHECKPOINT", help="such as best.pth, a run's folder, or a cross-validation's folder")
    add("paths", metavar="PATH", nargs="+", help="an image, or a folder to search at any depth")
    add("--ensemble", metavar="CHECKPOINT", nargs="+", action="extend", default=[], help="further ones to average")
    add("--mirror", action="store_true", help="average each image with its mirror image")
    add_form("--topk", type=int, metavar="K", help="give the K likeliest classes (default: 1, or all that apply)")
    add_form("--per_class", action="store_true", help="give a column of probabilities for each class")
    add_form("--embeddings", action="store_true", help="give the input of the model's head")
    add_form(
        "--threshold", type=float, help=f"for a multi-label model: give the classes above it (default: {THRESHOLD})"
    )
    add("--ids", action="store_true", help="name each image by its file's name, without folder and extension")
    add("--like", type=Path, metavar="SAMPLE.csv", help="take the rows and columns of this sample submission")
    add("--output", type=Path, metavar="FILE.csv", help="where to write (default: standard output)")
    add("--arch", action="append", default=[], help="for a model from a Python file: file.py:Name. It may be repeated")
    args = parser.parse_args(argv)
    mistakes = {
        "--topk must be 1 or more.": args.topk is not None and args.topk < 1,
        "--threshold must lie between 0 and 1.": args.threshold is not None and not 0 < args.threshold < 1,
        f"--output {args.output} is not a CSV file's name. Give one that ends in .csv.": (
            args.output and args.output.suffix.lower() != ".csv"
        ),
        "--like decides the ids and the columns. Drop --ids, --topk and --embeddings.": (
            args.like and (args.ids or args.topk or args.embeddings)
        ),
        "--like needs the one folder of the test images as PATH.": (
            args.like and not (len(args.paths) == 1 and os.path.isdir(args.paths[0]))
        ),
    }
    for message in filter(mistakes.get, mistakes):
        raise UserError(message)
    return args


def _bare_ids(images: Split) -> list[str]:
    ids = [Path(name).stem for name in images.names]
    repeated, times = Counter(ids).most_common(1)[0]
    if times > 1:
        raise UserError(f"{times} images have the id {repeated}. Drop --ids, or give only one of their folders.")
    return ids


def _form(args: argparse.Namespace, model: Ensemble, sample: Sample | None) -> Form:
    classes, threshold = model.classes, (args.threshold or THRESHOLD) if model.multi_label else None
    if args.threshold and not model.multi_label:
        raise UserError("--threshold is for a model that was trained with --multi_label. Drop the flag.")
    if sample:
        return sample.form(classes, threshold, args.per_class)
    if args.embeddings and len(model.members) > 1:
        raise UserError("the embeddings of different models cannot be averaged. Give one checkpoint.")
    if args.embeddings:
        return predictions.embeddings(model.members[0].embedding_width())
    if args.per_class:
        return predictions.probabilities(classes, range(len(classes)))
    if threshold and not args.topk:
        return predictions.labels(classes, threshold, "labels")
    return predictions.top_classes(classes, args.topk or 1)


def table(args: argparse.Namespace, failures: dict[str, str]) -> Iterator[Cells]:
    """The rows, a batch at a time, with the header first. Unreadable files go into `failures`."""
    sample = read_sample(args.like.absolute(), Path(args.paths[0]).absolute()) if args.like else None
    images = sample.images if sample else images_below(args.paths)
    ids = sample.ids if sample else _bare_ids(images) if args.ids else images.names
    model = Ensemble([args.checkpoint, *args.ensemble], args.arch)
    compute = Classifier.embeddings if args.embeddings else Classifier.probabilities
    with on_device(model.device), explaining_out_of_memory(FREE_THE_GPU):
        form = _form(args, model, sample)
        yield [[sample.header[0] if sample else "id" if args.ids else "path", *form.header]]
        for indices, rows, unreadable in model.answers(images, compute, args.mirror):
            failures |= unreadable
            if len(indices):
                yield [[ids[index], *cells] for index, cells in zip(indices, form.cells(rows), strict=True)]


def main(argv: list[str]) -> None:
    args = parse_arguments(argv)
    if args.output:
        inputs = {"--like": [args.like], "PATH": args.paths, "CHECKPOINT": [args.checkpoint, *args.ensemble]}
        check_predictions(args.output, inputs)
    failures: dict[str, str] = {}
    with atomic_write(args.output) if args.output else contextlib.nullcontext(sys.stdout.buffer) as output:
        for rows in table(args, failures):
            try:
                output.write(csv_text(rows, keeps_ids=bool(args.like)).encode(errors="surrogateescape"))
            except BrokenPipeError:  # The reader, such as `head`, has gone.
                exit_now(1)
    if args.output:
        note_predictions(args.output)
    for path, reason in failures.items():
        print(f"Cannot read {path}: {reason}", file=sys.stderr)
    if failures:
        raise UserError(f"{len(failures)} of the files cannot be read and have no row. Mend or remove them.")


if __name__ == "__main__":
    run_command(main)
