"""python -m imtrain.pack SRC OUT: convert a data set, once, into a pack that trains faster."""

from imtrain.config.options import Options, data_options
from imtrain.system.startup import collect_rarely

if __name__ == "__main__":
    collect_rarely()

import argparse
import os
import signal
from pathlib import Path

from imtrain.config.options import DATA_DEFAULTS
from imtrain.config.parser import absolute_paths, add_source_flags
from imtrain.data.decode import MAX_SIDE
from imtrain.data.readers.discover import find_source
from imtrain.data.readers.load import as_flagged, with_final_classes
from imtrain.data.readers.pack import Coding, is_pack, write_pack
from imtrain.system.errors import UserError, run_command
from imtrain.system.files import check_is_new


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m imtrain.pack", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("source", metavar="SRC", type=os.path.abspath, help="anything that train.py takes as --data_dir")
    add("out", metavar="OUT", type=os.path.abspath, help="the pack's folder, which must be new or empty")
    add("--max_side", type=int, default=512, help="longest side of a training image (default: 512)")
    add("--quality", type=int, default=90, help="JPEG quality of the training images (default: 90)")
    add("--val_fraction", type=float, default=0.1, help="the hold-out to leave as it is, if any (default: 0.1)")
    add_source_flags(parser.add_argument_group("As in train.py. The pack keeps what they say"))
    parser.set_defaults(multi_label=None)
    args = parser.parse_args(argv)
    if not (32 <= args.max_side <= MAX_SIDE and 1 <= args.quality <= 100 and 0 < args.val_fraction < 1):
        raise UserError(f"give --max_side from 32 to {MAX_SIDE}, --quality from 1 to 100 and --val_fraction below 1.")
    return args


def _source_flags(args: argparse.Namespace) -> Options:
    values = {name: value for name, value in vars(args).items() if name in DATA_DEFAULTS and value is not None}
    values |= absolute_paths(vars(args), args.source)
    return data_options(**values, data_dir=args.source)


def main(argv: list[str]) -> None:
    args = parse_arguments(argv)
    out = Path(args.out)
    check_is_new(out)
    if is_pack(Path(args.source)):
        raise UserError(f"{args.source} is a pack already. Pack the original images.")
    flags = _source_flags(args)
    source = find_source(flags)
    splits = as_flagged(source.read_all(), flags)
    for note in source.notes(list(splits.values())):
        print(note)
    if "train" in splits:
        splits["train"] = with_final_classes(splits["train"], flags)
    if "train" in splits and "val" in splits:
        splits["val"].relabel(splits["train"].classes, "the training split")  # Fail now, not in training.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the unfinished pack is removed.
    size = write_pack(out, splits, Coding(args.max_side, args.quality), args.val_fraction)
    print(f"Packed {sum(map(len, splits.values())):,} images into {size / 1e6:,.1f} MB.")
    print(f"Train from it with --data_dir {out}")


if __name__ == "__main__":
    run_command(main)
