"""Print docs/options.md from the parser:  python docs/make_options.py > docs/options.md"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from global_utils import build_parser

INTRODUCTION = """# Options

This page lists every flag of `train.py`. To see the same list in a terminal, run:

```bash
python train.py --help
```

The defaults are those for training from scratch. A run that starts from weights uses the
[fine-tuning defaults](fine-tuning.md) instead.

The log counts epochs from 1. Flags, `log.csv` and `result.json` count them from 0, and a numbered checkpoint is named
after the number of completed epochs.

An update is one optimizer step. The effective batch is the number of images in an update, which is `--batch_size` ×
`--batches_per_allreduce`. If an epoch's last update has fewer images, its learning rate is lower in proportion."""

SCHEDULES = """
In these formulas, t goes from 0 at the end of the warm-up to 1 at the end of training.

| `--lr_mode` | Learning rate |
|---|---|
| `cosine` | target + (peak − target) · (1 + cos πt) / 2 |
| `linear`, `poly` | target + (peak − target) · (1 − t)^power, where power is 1 for `linear` |
| `partial_cosine` | peak · max(0, cos(π · cycles · t)) |
| `step` | peak, multiplied by the decay factor for each listed epoch that has begun |
| `stagedecay` | peak, multiplied by the decay factor for each listed epoch that has ended |

Unless you give a learning rate, adaptive optimizers use one that does not depend on the batch size: 1 for adadelta,
0.01 for adagrad, 0.005 for lamb, 0.0001 for lion, and 0.001 for the others."""

RULES = """
## How flags combine

1. If two flags conflict, the later one wins, so a flag that you append to an experiment script always takes effect. The
   earlier flag is dropped, and the log says so. For example, `--optimizer adamw` drops an earlier `--nesterov`,
   `--lr_mode cosine` drops `--lr_stage_list`, and `--lr_per_256` drops `--lr`.
2. A flag that would have no effect is an error, such as `--mixup_alpha` without `--mixup`, unless it has its
   default value. An unknown flag is an error too.
3. Every switch has an opposite. `--no_mixup` undoes `--mixup`, and `--hflip` undoes `--no_hflip`.
4. You can append `--evaluate_only` or `--dataloader_testing` to a training command. They ignore the flags that they do
   not use.

## Config files

A `--config` file is YAML with lines of the form `option: value`. Its options count as flags that come before those on
the command line.

A run's `options.yaml` is such a file. It restores the options that you gave for that run. It does not restore the run's
folder, its resume flags, or resolved values such as a learning rate that was scaled to the batch size.

In `model_kwargs` and `opt_kwargs`, `1e-6` is a number and `(2, 2, 6, 2)` is a tuple, unless you quote them. Inside
`{...}`, write `[2, 2]` instead of `(2, 2)`.

`docs/make_options.py` generates this page from the parser."""


def row(action: argparse.Action) -> str:
    flags = ", ".join(f"`{flag}`" for flag in action.option_strings)
    values = ", ".join(f"`{choice}`" for choice in action.choices or ())
    default = " ".join(map(str, action.default)) if isinstance(action.default, list) else action.default
    shown = "off" if action.nargs == 0 else "" if default is None else f"`{default}`"
    meaning = str(action.help).replace("<", "\\<").replace("|", "\\|")
    return f"| {flags} | {shown} | {meaning}{f'. One of {values}' if values else ''} |"


def main() -> None:
    print(INTRODUCTION)
    for group in build_parser()._action_groups[2:]:
        print(f"\n## {group.title}\n\n| Flag | Default | Meaning |\n|---|---|---|")
        print(*(row(action) for action in group._group_actions if action.help != argparse.SUPPRESS), sep="\n")
        if group.title == "Learning rate":
            print(SCHEDULES)
    print(RULES)


if __name__ == "__main__":
    main()
