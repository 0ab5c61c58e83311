"""Print docs/options.md from the parser:  python docs/make_options.py > docs/options.md"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from global_utils import build_parser

INTRODUCTION = """# Options

`docs/make_options.py` writes this page from the parser. `python train.py --help` shows the same flags.

## How flags combine

- **A later flag wins.** So a flag that you add to an experiment script always has its effect. An earlier flag that no
  longer fits is dropped, and the log says so: `--optimizer adamw` drops a script's `--nesterov`, `--lr_mode cosine`
  drops its `--lr_stage_list`, and `--lr_per_256` drops its `--lr`.
- A flag that would have no effect is an error, such as `--mixup_alpha` without `--mixup`. So is an unknown flag.
- Each switch has an opposite: `--no_mixup` undoes `--mixup`, and `--hflip` undoes `--no_hflip`.
- `--evaluate_only` and `--dataloader_testing` can be added to a training command. They pass over the flags that they
  do not use.
- A `--config` file holds `option: value` lines. They count as flags that stand before the command line's. In
  `model_kwargs` and `opt_kwargs`, `1e-6` is a number and `(2, 2, 6, 2)` is a tuple, unless they are in quotes. A tuple
  needs a line of its own: inside braces, write a list.
- A run's `options.yaml` is such a file. It gives back what you chose for that run. It does not give back the run's
  folder, its resume flags, or values that were worked out, such as a rate that was scaled to the batch.

The defaults below are for training from scratch. A run from weights has [others](fine-tuning.md).

The log counts epochs from 1. Flags and files count them from 0. The effective batch is the batch per rank ×
ranks × `--batches_per_allreduce`. If an epoch's last update has fewer images, its rate is lower in proportion."""

SCHEDULES = """
With t going from 0 at the end of the warm-up to 1 at the end of training:

| `--lr_mode` | Rate |
|---|---|
| `cosine` | target + (peak − target) · (1 + cos πt) / 2 |
| `linear`, `poly` | target + (peak − target) · (1 − t)^power; power is 1 for `linear` |
| `partial_cosine` | peak · max(0, cos(π · cycles · t)) |
| `step` | peak × decay for each listed epoch that has begun |
| `stagedecay` | peak × decay for each listed epoch that has ended |

Unless a rate is given, adaptive optimizers start from one that does not grow with the batch: 1 for adadelta, 0.01 for
adagrad, 0.005 for lamb, 0.0001 for lion, and 0.001 for the others."""


def row(action: argparse.Action) -> str:
    flags = ", ".join(f"`{flag}`" for flag in action.option_strings)
    values = ", ".join(f"`{choice}`" for choice in action.choices or ())
    default = " ".join(map(str, action.default)) if isinstance(action.default, list) else action.default
    shown = "off" if action.nargs == 0 else "" if default is None else f"`{default}`"
    meaning = str(action.help).replace("<", "\\<")
    return f"| {flags} | {shown} | {meaning}{f'. One of {values}' if values else ''} |"


def main() -> None:
    print(INTRODUCTION)
    for group in build_parser()._action_groups[2:]:
        print(f"\n## {group.title}\n\n| Flag | Default | Meaning |\n|---|---|---|")
        print(*(row(action) for action in group._group_actions if action.help != argparse.SUPPRESS), sep="\n")
        if group.title == "Learning rate":
            print(SCHEDULES)


if __name__ == "__main__":
    main()
