"""Types for argparse: each turns a flag's text into a checked value."""

import argparse
import ast
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from imtrain.data.sources.flags import PLACE_FLAGS
from imtrain.models.model_files import LOCAL_DIR, names_python_file, split_reference
from imtrain.system.sizes import PlainSize, Size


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


def absolute_places(values: Mapping[str, Any], data_dir: str | None) -> dict[str, str]:
    """A split's folder or table may be named from the working folder, or else from the data folder."""

    def absolute(text: str) -> str:
        is_inside = (
            data_dir and not os.path.exists(text) and os.path.exists(os.path.join(data_dir, text.split("/")[0] or text))
        )
        return path(os.path.join(data_dir, text) if data_dir and is_inside else text)

    return {name: absolute(values[name]) for name in (*PLACE_FLAGS, "classes") if values[name]}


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
