"""python -m imtrain.pack SRC OUT: convert a data set, once, into a pack that trains faster."""

import argparse
import os
import signal
from pathlib import Path

from imtrain.data.pipeline.tiles import MAX_SIDE
from imtrain.data.sources.layouts import find_source
from imtrain.data.sources.pack import is_pack
from imtrain.data.sources.packing import Coding, write_pack
from imtrain.system.errors import UserError, run_command


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m imtrain.pack", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("source", metavar="SRC", type=os.path.abspath, help="anything that train.py takes as --data_dir")
    add("out", metavar="OUT", type=os.path.abspath, help="the pack's folder, which must be new or empty")
    add("--max_side", type=int, default=512, help="longest side of a training image (default: 512)")
    add("--quality", type=int, default=90, help="JPEG quality of the training images (default: 90)")
    add("--train_list", type=os.path.abspath, help="as in train.py")
    add("--val_list", type=os.path.abspath, help="as in train.py")
    add("--group_column", help="as in train.py; the pack keeps the groups, and every run on it honours them")
    add("--val_fraction", type=float, default=0.1, help="the hold-out to leave as it is, if any (default: 0.1)")
    args = parser.parse_args(argv)
    if not (32 <= args.max_side <= MAX_SIDE and 1 <= args.quality <= 100 and 0 < args.val_fraction < 1):
        raise UserError(f"give --max_side from 32 to {MAX_SIDE}, --quality from 1 to 100 and --val_fraction below 1.")
    if args.group_column and not args.train_list:
        raise UserError("--group_column needs --train_list.")
    return args


def main(argv: list[str]) -> None:
    args = parse_arguments(argv)
    out = Path(args.out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Choose a new one, or remove it.")
    if is_pack(Path(args.source)):
        raise UserError(f"{args.source} is a pack already. Pack the original images.")
    source = find_source("folder", args.source, args.train_list, args.val_list, args.group_column)
    readers = {"train": source.train, "val": source.val, "test": source.test}
    splits = {name: split for name, read in readers.items() if read and len(split := read())}
    if "train" in splits and "val" in splits:
        splits["val"].relabel(splits["train"].occupied_classes(), "the training split")  # Fail now, not in training.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the unfinished pack is removed.
    size = write_pack(out, splits, Coding(args.max_side, args.quality), args.val_fraction)
    print(f"Packed {sum(map(len, splits.values())):,} images into {size / 1e6:,.1f} MB.")
    print(f"Train from it with --data_dir {out}")


if __name__ == "__main__":
    run_command(main)
