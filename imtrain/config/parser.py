"""argparse, extended with negatable switches, config files, Python keywords and a record of which flags were given."""

import argparse
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from imtrain.config.options import Options
from imtrain.config.values import KEYWORD_OPTIONS, absolute_paths, data_path, read_config
from imtrain.models.user_file import is_model_file
from imtrain.system.errors import FlagError, suggestion

ArgumentGroup = argparse._ArgumentGroup

TYPO_SIMILARITY = 0.82  # An unknown flag this similar to one of ours is a typo, and not a flag of a model file.
# The flags of timm's and torchvision's training scripts, with underscores for hyphens, and our equivalents.
COUNTERPARTS = {
    **dict.fromkeys(["--data", "--data_path"], "--data_dir"),
    **dict.fromkeys(["--output", "--output_dir", "--experiment"], "--save_dir"),
    **dict.fromkeys(["-j", "--workers"], "--workers_per_gpu"),
    **dict.fromkeys(["--img_size", "--input_size", "--train_crop_size"], "--input_image_size"),
    **dict.fromkeys(["--warmup_epochs", "--lr_warmup_epochs"], "--warmup"),
    **dict.fromkeys(["--sched", "--lr_scheduler"], "--lr_mode"),
    **dict.fromkeys(["--min_lr", "--lr_min"], "--target_lr"),
    **dict.fromkeys(["--decay_milestones", "--decay_epochs", "--lr_step_size"], "--lr_stage_list"),
    **dict.fromkeys(["--decay_rate", "--lr_gamma"], "--lr_stage_decay"),
    **dict.fromkeys(["--clip_grad", "--clip_grad_norm"], "--grad_clip"),
    **dict.fromkeys(["--opt_betas", "--opt_eps"], "--opt_kwargs"),
    **dict.fromkeys(["--amp", "--amp_dtype"], "--precision"),
    **dict.fromkeys(["--drop", "--drop_path"], "--model_kwargs"),
    **dict.fromkeys(["--aa", "--ra_magnitude"], "--rand_augment"),
    **dict.fromkeys(["--aug_repeats", "--ra_sampler", "--ra_reps"], "--repeated_augment"),
    **dict.fromkeys(["--crop_pct", "--val_resize_size"], "--input_image_crop"),
    **dict.fromkeys(["--initial_checkpoint", "--checkpoint", "--pretrained_path"], "--load_parameters_from"),
    **dict.fromkeys(["--log_wandb", "--wandb_project"], "--wandb"),
    "-b": "--batch_size_per_gpu",
    "--batch": "--batch_size",
    "--learning_rate": "--lr",
    "--model": "--arch",
    "--class_map": "--classes",
    "--weights": "--pretrained",
    "--opt": "--optimizer",
    "--lr_base": "--lr_per_256",
    "--clip_mode": "--grad_clip_mode",
    "--grad_accum_steps": "--batches_per_allreduce",
    "--smoothing": "--label_smoothing_eps",
    "--scale": "--crop_scale",
    "--ratio": "--crop_ratio",
    "--reprob": "--random_erase_prob",
    "--no_aug": "--no_data_augment",
    "--train_interpolation": "--interpolation",
    "--val_crop_size": "--val_image_size",
    "--model_ema": "--ema",
    "--model_ema_decay": "--ema_decay",
    "--eval_metric": "--best_metric",
    "--val_interval": "--val_freq",
    "--test_only": "--evaluate_only",
    "--log_interval": "--print_freq",
    "--checkpoint_hist": "--keep_checkpoints",
    "--torchcompile": "--compile",
    "--device": "--gpu",
    "--use_deterministic_algorithms": "--deterministic",
}
NOT_NEEDED = {
    "--channels_last": "Models use that memory layout by default.",
    "--pin_mem": "The loader's memory is always pinned.",
    "--sched_on_updates": "The learning rate always changes at every update.",
    "--use_multi_epochs_loader": "The loader's workers always persist for the whole run.",
}


def counterpart(flag: str) -> str:
    """Return a hint for an error message about another script's flag, or an empty string."""
    name = flag[:2] + flag[2:].replace("-", "_")
    if name in NOT_NEEDED:
        return f" {NOT_NEEDED[name]}"
    return f" Did you mean {COUNTERPARTS[name]}?" if name in COUNTERPARTS else ""


def add_switch(group: ArgumentGroup, flag: str, help: str) -> None:
    """Add a boolean flag and its hidden opposite, such as --no_mixup for --mixup, and --hflip for --no_hflip."""
    name = flag.removeprefix("--")
    group.add_argument(flag, action="store_true", help=help)
    opposite = f"--{name.removeprefix('no_')}" if name.startswith("no_") else f"--no_{name}"
    group.add_argument(opposite, f"--no-{name}", dest=name, action="store_false", help=argparse.SUPPRESS)


class _Formatter(argparse.HelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.nargs != 0 and action.default not in (None, [])
        return f"{action.help} (default: %(default)s)" if has_default else str(action.help)


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=_Formatter, usage="%(prog)s [flags]", **settings)

    def error(self, message: str) -> NoReturn:
        raise FlagError(message)

    def as_argv(self, options: Mapping[str, Any], source: str) -> list[str]:
        """Turn the options of a config file or a Python call into flags, so that they get the same checks."""
        argv = list(map(str, options.get("model_argv") or []))
        for key, value in options.items():
            if key != "model_argv":
                argv += self._as_flag(str(key).lstrip("-"), value, source)
        return argv

    def _as_flag(self, name: str, value: Any, source: str) -> list[str]:
        flag, known = f"--{name}", self._option_string_actions
        action = known.get(flag)
        if action is None or action.dest == "help":
            names = [other.lstrip("-") for other in known]
            hint = counterpart(flag).replace("--", "") or suggestion(name, names)
            self.error(f"{source} has the unknown option {name}.{hint}")
        if value is None:
            return []
        if action.nargs == 0:
            if not isinstance(value, bool):
                self.error(f"{name} in {source} is a switch, so it must be true or false, not {value!r}.")
            turns_on = value == action.const  # `hflip: false` turns no_hflip on.
            return [f"--{action.dest}" if turns_on else f"--no-{action.dest}"]
        if isinstance(value, Mapping):
            for key in (key for key in value if not str(key).isidentifier()):
                self.error(f"{name} in {source} has the key {key!r}. Inside braces, write several values as [1, 2].")
            return [flag, *(f"{key}={item!r}" for key, item in value.items())]
        if isinstance(value, list | tuple):
            return [flag, *map(str, value)] if action.nargs else [f"{flag}={','.join(map(str, value))}"]
        if isinstance(value, bool):  # YAML reads a bare on or off as a boolean.
            value = "on" if value else "off"
        return [f"{flag}={os.fspath(value) if isinstance(value, os.PathLike) else value}"]

    def _given_in(self, argv: list[str]) -> tuple[str, ...]:
        """Return the options that were given, ordered by their last occurrence."""
        actions = [self._option_string_actions.get(token.partition("=")[0]) for token in argv]
        latest_first = dict.fromkeys(action.dest for action in reversed(actions) if action)
        return tuple(reversed(latest_first))

    def _check_leftovers(self, leftovers: list[str], may_be_for_model: bool) -> None:
        for token in leftovers:
            flag = token.partition("=")[0]
            if may_be_for_model:
                nearest = suggestion(flag, self._option_string_actions, TYPO_SIMILARITY)
            else:
                nearest = counterpart(flag) or suggestion(flag, self._option_string_actions)
            if not may_be_for_model or (nearest and flag.startswith("--")):
                self.error(f"unknown flag {flag}.{nearest or ' --help lists them all.'}")

    def parse(self, argv: list[str]) -> Options:
        """A config file's options come before the command line's. `model_argv` gets the flags of a model file."""
        found, _ = self.parse_known_args(argv)
        if found.config:
            argv = self.as_argv(read_config(found.config), found.config) + argv
        found, leftovers = self.parse_known_args(argv)
        self._check_leftovers(leftovers, any(is_model_file(arch or "") for arch in (found.arch, found.teacher_arch)))
        values: dict[str, Any] = vars(found) | {"model_argv": leftovers}
        for name in KEYWORD_OPTIONS:
            values[name] = dict(values[name] or [])
        for name in ("mean", "std"):
            if len(values[name]) == 1:
                values[name] = values[name] * 3
        values |= absolute_paths(values, values["data_dir"])
        config_file = values.pop("config")
        given = tuple(name for name in self._given_in(argv) if name != "config")
        return Options(values, ("model_argv", *given) if leftovers else given, (), config_file)


# fmt: off
def add_source_flags(group: ArgumentGroup) -> None:
    """Add the flags that train.py and imtrain.pack share, which say where the splits are and how tables are read."""
    add, switch = group.add_argument, partial(add_switch, group)
    add("--train_dir", type=data_path, metavar="DIR",
        help="folder of class folders for training; with --train_list, the folder that holds that table's images")
    add("--val_dir", type=data_path, metavar="DIR", help="like --train_dir, for validation")
    add("--test_dir", type=data_path, metavar="DIR", help="like --train_dir, for the test split")
    add("--train_list", type=data_path, metavar="FILE",
        help="table of training images and their labels, as CSV, JSON Lines or Parquet")
    add("--val_list", type=data_path, metavar="FILE", help="like --train_list, for validation")
    add("--test_list", type=data_path, metavar="FILE", help="like --train_list, for the test split")
    add("--image_column", metavar="NAME", help="the table's image column, by header or by number starting at 1")
    add("--label_column", metavar="NAME", nargs="+", help="the table's label column, or several columns of 0 and 1")
    add("--split_column", metavar="NAME",
        help="the table's column that says train, val or test; true means val and false means train")
    add("--group_column", metavar="NAME",
        help="the table's column of groups, such as patients; a group is never divided between splits")
    add("--exclude", metavar="PATTERN", nargs="+", action="extend",
        help="ignore paths in the data folder that match, such as '*/masks/*'")
    add("--classes", type=data_path, metavar="FILE", help="text file with one class name per line, in output order")
    switch("--multi_label",
           "each image has any number of classes; labels in a cell are separated by spaces, commas, semicolons or |")
# fmt: on
