"""Types for argparse, each of which turns a flag's text into a checked value, and YAML config files."""

import argparse
import ast
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import yaml

from imtrain.config.options import PATH_FLAGS
from imtrain.models.user_file import LOCAL_DIR, is_model_file, split_reference
from imtrain.system.errors import FlagError
from imtrain.system.files import with_lists
from imtrain.system.sizes import PlainSize, Size

DERIVED = "derived"
DERIVED_NOTE = (
    "# Defaults and resolved values. --config ignores an option above as long as it has the value listed here."
)
NOT_RESTORED = ("save_dir", "resume", "auto_resume")
KEYWORD_OPTIONS = ("model_kwargs", "opt_kwargs")
STRING = "tag:yaml.org,2002:str"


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
            raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")
        return value

    return parse


def path(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty (is a shell variable unset?)")
    return os.path.abspath(os.path.expanduser(text))


def data_path(text: str) -> str:
    """A path that may be relative to --data_dir. `absolute_paths` resolves it."""
    path(text)
    return os.path.expanduser(text)


def absolute_paths(values: Mapping[str, Any], data_dir: str | None) -> dict[str, str]:
    """Resolve each split's folder or table relative to the working directory or, failing that, to --data_dir."""

    def absolute(text: str) -> str:
        is_inside = (
            data_dir and not os.path.exists(text) and os.path.exists(os.path.join(data_dir, text.split("/")[0] or text))
        )
        return path(os.path.join(data_dir, text) if data_dir and is_inside else text)

    return {name: absolute(values[name]) for name in (*PATH_FLAGS, "classes") if values[name]}


def architecture(text: str) -> str:
    if text.startswith(LOCAL_DIR):
        return LOCAL_DIR + path(text.removeprefix(LOCAL_DIR))
    if not is_model_file(text):
        return text
    file, name = split_reference(text)
    return f"{os.path.normpath(file)}:{name}"


def epoch_list(text: str) -> str | None:
    epochs = [number(int, 0)(part) for part in text.strip("[] ").split(",") if part.strip()]
    return ",".join(map(str, sorted(epochs))) or None


def key_value(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    # As a string, "false" would be true.
    return key, literal(value.capitalize() if value.lower() in ("true", "false", "none") else value)


def literal(text: str) -> Any:
    """Parse a Python literal. Any other text is returned as it is."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


positive_int, non_negative_int = number(int, 1), number(int, 0)
positive, non_negative = number(float, 0, strict=True), number(float, 0)
fraction, positive_fraction = number(float, 0, 1), number(float, 0, 1, strict=True)


def size(text: str) -> PlainSize:
    """Parse 224 or 64x256. A list of two values in a config file arrives as 64,256."""
    if not re.fullmatch(r"[1-9]\d*([xX×,][1-9]\d*)?", text):
        raise argparse.ArgumentTypeError(f"expected a side such as 224, or HEIGHTxWIDTH such as 64x256, not {text!r}")
    sides = [int(side) for side in re.findall(r"\d+", text)]
    return Size(sides[0], sides[-1]).plain


def finite(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"expected a finite number, not {text!r}")
    return value


def stages(text: str) -> str:
    if text != "backbone" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected backbone or a number of stages, not {text!r}")
    return text if text == "backbone" else str(int(text))


def loss_scale(text: str) -> str:
    return text if text == "dynamic" else str(positive(text))


class _Unquoted(str):
    """A string that had no quotes. YAML 1.1 has no tuples, and reads `1e-6` and `2,2,6,2` as such strings."""


class _Loader(yaml.SafeLoader):
    def construct_text(self, node: yaml.ScalarNode) -> str:
        return node.value if node.style else _Unquoted(node.value)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


class _RoundTripDumper(_Dumper):
    """Writes values so that `_as_on_command_line` reads them back unchanged."""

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
    """Read a config file. From a run's options.yaml, take only what the user gave or has edited since."""
    try:
        with open(file, "rb") as stream:
            config = yaml.load(stream, _Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise FlagError(f"cannot read --config {file}: {' '.join(str(error).split())}") from error
    if not isinstance(config, dict):
        raise FlagError(f"{file} must consist of lines of the form `option: value`.")
    if "config" in config:
        raise FlagError(f"{file} names another config file. Put all the options into one file.")
    config |= {name: _as_on_command_line(config[name]) for name in KEYWORD_OPTIONS if name in config}
    derived = config.pop(DERIVED, None)
    if not isinstance(derived, dict):
        return config
    unchanged = [name for name, value in derived.items() if with_lists(config.get(name)) == value]
    return {name: value for name, value in config.items() if name not in (*NOT_RESTORED, *unchanged)}


def options_yaml(options: Mapping[str, Any], given: Collection[str]) -> str:
    derived = {name: value for name, value in options.items() if name not in given}
    values = yaml.dump(dict(options), Dumper=_RoundTripDumper, sort_keys=False, allow_unicode=True)
    in_braces = yaml.dump(derived, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=True)
    return f"{values}\n{DERIVED_NOTE}\n{DERIVED}: {in_braces}"
