"""python -m imtrain.pack SRC OUT: convert a data set into a pack, which loads faster in training."""

from imtrain.config.options import Options, data_options
from imtrain.system.startup import reduce_gc

if __name__ == "__main__":
    reduce_gc()

import argparse
import os
import signal
from pathlib import Path

from imtrain.config.options import DATA_DEFAULTS
from imtrain.config.parser import add_source_flags
from imtrain.config.values import absolute_paths
from imtrain.data.decode import MAX_SIDE
from imtrain.data.readers.discover import find_source
from imtrain.data.readers.load import apply_label_options, with_final_classes
from imtrain.data.readers.pack import is_pack, write_pack
from imtrain.system.errors import UserError, run_command
from imtrain.system.files import check_is_new


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m imtrain.pack", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("source", metavar="SRC", type=os.path.abspath, help="anything that train.py accepts as --data_dir")
    add("out", metavar="OUT", type=os.path.abspath, help="the output folder, which must be new or empty")
    add("--max_side", type=int, default=512, help="longest side of a training image (default: 512)")
    add("--quality", type=int, default=90, help="JPEG quality of the training images (default: 90)")
    add("--val_fraction", type=float, default=0.1, help="hold-out fraction to store unchanged (default: 0.1)")
    add_source_flags(
        parser.add_argument_group("data options, as in train.py (the pack stores the resulting splits and labels)")
    )
    parser.set_defaults(multi_label=None)
    args = parser.parse_args(argv)
    if not (32 <= args.max_side <= MAX_SIDE and 1 <= args.quality <= 100 and 0 < args.val_fraction < 1):
        raise UserError(f"--max_side must be 32 to {MAX_SIDE}, --quality 1 to 100, and --val_fraction between 0 and 1.")
    return args


def _data_options(args: argparse.Namespace) -> Options:
    values = {name: value for name, value in vars(args).items() if name in DATA_DEFAULTS and value is not None}
    values |= absolute_paths(vars(args), args.source)
    return data_options(**values, data_dir=args.source)


def main(argv: list[str]) -> None:
    args = parse_arguments(argv)
    out = Path(args.out)
    check_is_new(out)
    if is_pack(Path(args.source)):
        raise UserError(f"{args.source} is already a pack. Pack the original images.")
    opt = _data_options(args)
    source = find_source(opt)
    splits = apply_label_options(source.read_all(), opt)
    for note in source.notes(list(splits.values())):
        print(note)
    if "train" in splits:
        splits["train"] = with_final_classes(splits["train"], opt)
    if "train" in splits and "val" in splits:
        splits["val"].relabel(splits["train"].classes, "the training split")  # Report unknown classes now.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The unfinished pack is then removed.
    size = write_pack(out, splits, args.max_side, args.quality, args.val_fraction)
    print(f"Packed {sum(map(len, splits.values())):,} images into {size / 1e6:,.1f} MB.")
    print(f"Train from it with --data_dir {out}")


if __name__ == "__main__":
    run_command(main)
