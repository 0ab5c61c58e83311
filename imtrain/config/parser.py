"""argparse, extended with checked value types, negatable switches, config files and Python keywords."""

import argparse
import ast
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NoReturn

import yaml

from imtrain.config.options import PATH_FLAGS, Options
from imtrain.models.user_file import LOCAL_DIR, names_python_file, split_reference
from imtrain.system.errors import FlagError, suggestion
from imtrain.system.files import with_lists
from imtrain.system.sizes import PlainSize, Size

# Types for argparse: each turns a flag's text into a checked value.


def number(kind: type, low: float, high: float = math.inf, *, strict: bool = False) -> Callable[[str], Any]:
    """A finite number from `low` to `high`, or with `strict`, above `low`."""
    wanted = f"{'a whole' if kind is int else 'a'} number {'above' if strict else 'of at least'} {low}"
    wanted += f" and at most {high}" if high < math.inf else ""

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (low <= value <= high and math.isfinite(value)) or (strict and value == low):
            raise argparse.ArgumentTypeError(f"give {wanted}, not {text!r}")
        return value

    return parse


def path(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty (is a shell variable unset?)")
    return os.path.abspath(os.path.expanduser(text))


def place(text: str) -> str:
    """A path that `absolute_places` completes."""
    path(text)
    return os.path.expanduser(text)


def absolute_paths(values: Mapping[str, Any], data_dir: str | None) -> dict[str, str]:
    """A split's folder or table may be named from the working folder, or else from the data folder."""

    def absolute(text: str) -> str:
        is_inside = (
            data_dir and not os.path.exists(text) and os.path.exists(os.path.join(data_dir, text.split("/")[0] or text))
        )
        return path(os.path.join(data_dir, text) if data_dir and is_inside else text)

    return {name: absolute(values[name]) for name in (*PATH_FLAGS, "classes") if values[name]}


def architecture(text: str) -> str:
    if text.startswith(LOCAL_DIR):
        return LOCAL_DIR + path(text.removeprefix(LOCAL_DIR))
    if not names_python_file(text):
        return text
    file, name = split_reference(text)
    return f"{os.path.normpath(file)}:{name}"


def epoch_list(text: str) -> str | None:
    epochs = [number(int, 0)(part) for part in text.strip("[] ").split(",") if part.strip()]
    return ",".join(map(str, sorted(epochs))) or None


def key_value(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"give KEY=VALUE, not {text!r}")
    # As a string, "false" would be true.
    return key, literal(value.capitalize() if value.lower() in ("true", "false", "none") else value)


def literal(text: str) -> Any:
    """The Python value that the text spells, or else the text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


count, index = number(int, 1), number(int, 0)
positive, amount = number(float, 0, strict=True), number(float, 0)
share, positive_share = number(float, 0, 1), number(float, 0, 1, strict=True)


def size(text: str) -> PlainSize:
    """A config file's list of two arrives with a comma."""
    if not re.fullmatch(r"[1-9]\d*([xX×,][1-9]\d*)?", text):
        raise argparse.ArgumentTypeError(f"give a side such as 224, or HEIGHTxWIDTH such as 64x256, not {text!r}")
    sides = [int(side) for side in re.findall(r"\d+", text)]
    return Size(sides[0], sides[-1]).plain


def finite(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"give a finite number, not {text!r}")
    return value


def stages(text: str) -> str:
    if text != "backbone" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give backbone or a number of stages, not {text!r}")
    return text if text == "backbone" else str(int(text))


def loss_scale(text: str) -> str:
    return text if text == "dynamic" else str(positive(text))


# Config files. A run's options.yaml is one.


DERIVED = "derived"
DERIVED_NOTE = (
    "# Defaults and worked-out values. --config passes over an option above while it has the value given here."
)
NOT_TAKEN_BACK = ("save_dir", "resume", "auto_resume")
KEYWORD_OPTIONS = ("model_kwargs", "opt_kwargs")
STRING = "tag:yaml.org,2002:str"


class _Unquoted(str):
    """Text without quotes. YAML 1.1 takes `1e-6` and `2,2,6,2` for such text, and has no tuples."""


class _Loader(yaml.SafeLoader):
    def construct_text(self, node: yaml.ScalarNode) -> str:
        return node.value if node.style else _Unquoted(node.value)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


class _RoundTripDumper(_Dumper):
    """What it writes, `_as_on_command_line` reads back as the same values."""

    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar(STRING, text, "'" if _is_number_or_tuple(text) else None)

    def represent_tuple(self, items: tuple[Any, ...]) -> yaml.Node:
        needs_quotes = not self.analyze_scalar(repr(items)).allow_block_plain
        return self.represent_list(items) if needs_quotes else self.represent_scalar(STRING, repr(items))


_Loader.add_constructor(STRING, _Loader.construct_text)
_RoundTripDumper.add_representer(str, _RoundTripDumper.represent_text)
_RoundTripDumper.add_representer(tuple, _RoundTripDumper.represent_tuple)


def _is_number_or_tuple(text: str) -> bool:
    return isinstance(literal(text), float | tuple)


def _as_on_command_line(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_on_command_line(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_on_command_line, value))
    return literal(value) if isinstance(value, _Unquoted) and _is_number_or_tuple(value) else value


def read_config(file: str) -> dict[str, Any]:
    """Of an options.yaml, only what the user chose for that run or has edited since."""
    try:
        with open(file, "rb") as stream:
            config = yaml.load(stream, _Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise FlagError(f"cannot read --config {file}: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise FlagError(f"{file} does not hold lines of `option: value`.")
    if "config" in config:
        raise FlagError(f"{file} names another config file. Put all the options into one.")
    config |= {name: _as_on_command_line(config[name]) for name in KEYWORD_OPTIONS if name in config}
    derived = config.pop(DERIVED, None)
    if not isinstance(derived, dict):
        return config
    unchanged = [name for name, value in derived.items() if with_lists(config.get(name)) == value]
    return {name: value for name, value in config.items() if name not in (*NOT_TAKEN_BACK, *unchanged)}


def options_yaml(options: Mapping[str, Any], given: Collection[str]) -> str:
    derived = {name: value for name, value in options.items() if name not in given}
    values = yaml.dump(dict(options), Dumper=_RoundTripDumper, sort_keys=False, allow_unicode=True)
    in_braces = yaml.dump(derived, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=True)
    return f"{values}\n{DERIVED_NOTE}\n{DERIVED}: {in_braces}"


# The flags of timm's and torchvision's training scripts, and what to give in their place.


# With underscores for their hyphens. A flag that differs from ours only in those needs no line.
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
    "--channels_last": "Models are put in that layout by default.",
    "--pin_mem": "The loader's memory is always page-locked.",
    "--sched_on_updates": "The rate always changes at each update.",
    "--use_multi_epochs_loader": "The loader's workers always last for the whole run.",
}


def counterpart(flag: str) -> str:
    """A sentence for an error message, or nothing."""
    name = flag[:2] + flag[2:].replace("-", "_")
    if name in NOT_NEEDED:
        return f" {NOT_NEEDED[name]}"
    return f" Did you mean {COUNTERPARTS[name]}?" if name in COUNTERPARTS else ""


# argparse, with switches that can be turned off, config files, Python keywords, and a record of who gave what.


NEAR_MISS = 0.85  # A flag that is this much like one of ours is a typing error, and not a model file's own.
Group = argparse._ArgumentGroup


def add_switch(group: Group, flag: str, help: str) -> None:
    """An option that is off by default, and its unlisted opposite: --no_mixup for --mixup, --hflip for --no_hflip."""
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
        """A config file's or a call's options as flags, so that they get the same checks as typed ones."""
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
                self.error(f"{name} in {source} is a switch: give true or false, not {value!r}.")
            turns_on = value == action.const  # `hflip: false` turns no_hflip on.
            return [f"--{action.dest}" if turns_on else f"--no-{action.dest}"]
        if isinstance(value, Mapping):
            for key in (key for key in value if not str(key).isidentifier()):
                self.error(f"{name} in {source} has the key {key!r}. Inside braces, write several values as [1, 2].")
            return [flag, *(f"{key}={item!r}" for key, item in value.items())]
        if isinstance(value, list | tuple):
            return [flag, *map(str, value)] if action.nargs else [f"{flag}={','.join(map(str, value))}"]
        if isinstance(value, bool):  # YAML reads a bare on or off as a truth value.
            value = "on" if value else "off"
        return [f"{flag}={os.fspath(value) if isinstance(value, os.PathLike) else value}"]

    def _given_in(self, argv: list[str]) -> tuple[str, ...]:
        """Each option once, at the place where it was last given."""
        actions = [self._option_string_actions.get(token.partition("=")[0]) for token in argv]
        latest_first = dict.fromkeys(action.dest for action in reversed(actions) if action)
        return tuple(reversed(latest_first))

    def _check_leftovers(self, leftovers: list[str], may_be_for_model: bool) -> None:
        for token in leftovers:
            flag = token.partition("=")[0]
            if may_be_for_model:
                nearest = suggestion(flag, self._option_string_actions, NEAR_MISS)
            else:
                nearest = counterpart(flag) or suggestion(flag, self._option_string_actions)
            if not may_be_for_model or (nearest and flag.startswith("--")):
                self.error(f"unknown flag {flag}.{nearest or ' --help lists them all.'}")

    def parse(self, argv: list[str]) -> Options:
        """A config file's options count as flags that stand before the others. `model_argv` holds a model file's."""
        found, _ = self.parse_known_args(argv)
        if found.config:
            argv = self.as_argv(read_config(found.config), found.config) + argv
        found, leftovers = self.parse_known_args(argv)
        self._check_leftovers(
            leftovers, any(names_python_file(arch or "") for arch in (found.arch, found.teacher_arch))
        )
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


# The flags that train.py and imtrain.pack share: where the splits are, and how tables are read.


# fmt: off
def add_source_flags(group: Group) -> None:
    add, switch = group.add_argument, partial(add_switch, group)
    add("--train_dir", type=place, metavar="DIR",
        help="its folders are the classes; with --train_list, that table's images lie here")
    add("--val_dir", type=place, metavar="DIR", help="the same for validation")
    add("--test_dir", type=place, metavar="DIR", help="the same for the test split")
    add("--train_list", type=place, metavar="FILE", help="a table of images and labels: CSV, JSON Lines or Parquet")
    add("--val_list", type=place, metavar="FILE", help="the same for validation")
    add("--test_list", type=place, metavar="FILE", help="the same for the test split")
    add("--image_column", metavar="NAME", help="a table's column of images, by header or by number from 1")
    add("--label_column", metavar="NAME", nargs="+", help="its column of labels, or several columns of 0 and 1")
    add("--split_column", metavar="NAME", help="its column that says train, val or test; true is val, false is train")
    add("--group_column", metavar="NAME", help="its column whose groups stay on one side of every split")
    add("--exclude", metavar="PATTERN", nargs="+", action="extend",
        help="paths below the data folder to leave out, such as '*/masks/*'")
    add("--classes", type=place, metavar="FILE", help="the classes' names, one on each line, in the outputs' order")
    switch("--multi_label", "an image has any number of classes; spaces, commas, semicolons or bars part a cell's")
# fmt: on
