"""python -m imtrain.predict CHECKPOINT PATH...: class names and probabilities for images, as CSV."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import imtrain
from imtrain.data.sources.loose import images_below
from imtrain.system.errors import UserError, exit_now, run_command
from imtrain.system.files import atomic_write, csv_text

Row = list[object]


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m imtrain.predict", description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="such as a run's best.pth")
    parser.add_argument("paths", metavar="PATH", nargs="+", help="an image, or a folder to search at any depth")
    parser.add_argument("--topk", type=int, default=1, metavar="K", help="classes to give for each image (default: 1)")
    parser.add_argument("--output", type=Path, metavar="FILE.csv", help="where to write (default: standard output)")
    parser.add_argument("--arch", help="for a model from a Python file: file.py:Name")
    args = parser.parse_args(argv)
    if args.topk < 1:
        raise UserError("--topk must be 1 or more.")
    if args.output and args.output.suffix.lower() != ".csv":
        raise UserError(f"--output {args.output} is not a CSV file's name. Give one that ends in .csv.")
    return args


def table(args: argparse.Namespace, failures: dict[str, str]) -> Iterator[list[Row]]:
    """The rows, a batch at a time, with the header first. Unreadable files go into `failures`."""
    images, model = images_below(args.paths), imtrain.load(args.checkpoint, args.arch)
    topk = min(args.topk, len(model.classes))
    header: Row = ["path", "label", "probability"]
    for place in range(2, topk + 1):
        header += [f"label_{place}", f"probability_{place}"]
    yield [header]

    for answers in model.answers(images, model.probabilities):
        failures |= answers.failures
        probabilities, labels = (part[:, :topk].tolist() for part in answers.rows.sort(descending=True, stable=True))
        rows: list[Row] = [[images.path(index)] for index in answers.indices]
        for row, own_labels, own_probabilities in zip(rows, labels, probabilities, strict=True):
            for label, probability in zip(own_labels, own_probabilities, strict=True):
                row += [model.classes[label], round(probability, 6)]
        yield rows


def main(argv: list[str]) -> None:
    args = parse_arguments(argv)
    failures: dict[str, str] = {}
    with atomic_write(args.output) if args.output else contextlib.nullcontext(sys.stdout.buffer) as output:
        for rows in table(args, failures):
            try:
                output.write(csv_text(rows).encode(errors="surrogateescape"))
            except BrokenPipeError:  # The reader, such as `head`, has gone.
                exit_now(1)
    for path, reason in failures.items():
        print(f"Cannot read {path}: {reason}", file=sys.stderr)
    if failures:
        raise UserError(f"{len(failures)} of the files cannot be read and have no row. Mend or remove them.")


if __name__ == "__main__":
    run_command(main)
