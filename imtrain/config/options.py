"""`Options`, the read-only namespace that holds a run's flags.

A run has two of them. `args` is the command line as parsed. `opt` is the result of `resolve_options`, where every
value that depends on the data, the weights or the machine has been filled in.
"""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn

PATH_FLAGS = ["train_dir", "val_dir", "test_dir", "train_list", "val_list", "test_list"]
COLUMN_FLAGS = ["image_column", "label_column", "split_column", "group_column"]
# The flags that say where the images and their labels are, with their defaults.
DATA_DEFAULTS = {
    "dataset": "folder",
    **dict.fromkeys(["data_dir", *PATH_FLAGS, "exclude", "classes", *COLUMN_FLAGS]),
    "multi_label": False,
}
# The flags whose defaults a recipe may choose, in the order in which the log lists them.
RECIPE_OPTIONS = (
    *("optimizer", "lr", "head_lr_scale", "weight_decay", "batch_size", "epochs", "warmup", "val_freq"),
    *("freeze", "zero_head", "crop_scale", "input_image_crop", "label_smoothing", "label_smoothing_eps"),
)


class Options(argparse.Namespace):
    """An attribute for each flag. `vars(opt)` leaves out the four attributes below."""

    __slots__ = ("given", "chosen", "notes", "config_file")
    given: tuple[str, ...]
    """The flags that the user set, in order."""
    chosen: tuple[str, ...]
    """The flags whose values a recipe chose."""
    notes: tuple[str, ...]
    """Log messages about flags that a later flag overrode."""
    config_file: str | None
    """The file given as --config. Its options are already included."""

    def __init__(
        self,
        values: Mapping[str, Any],
        given: tuple[str, ...] = (),
        notes: tuple[str, ...] = (),
        config_file: str | None = None,
        chosen: tuple[str, ...] = (),
    ) -> None:
        vars(self).update(values)
        for name, value in zip(self.__slots__, (given, chosen, notes, config_file), strict=True):
            object.__setattr__(self, name, value)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"options are read-only. For a copy with another {name}, call opt.replaced({name}=...).")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        return Options, (dict(vars(self)), self.given, self.notes, self.config_file, self.chosen)

    def replaced(self, **values: Any) -> "Options":
        """A copy with these values. A flag whose value changes no longer counts as given by the user."""
        given = tuple(name for name in self.given if name not in values or values[name] == getattr(self, name))
        return Options(vars(self) | values, given, self.notes, self.config_file, self.chosen)

    def with_defaults(self, values: Mapping[str, Any]) -> "Options":
        """A copy with these values for the flags that the user did not give."""
        return self.replaced(**{name: value for name, value in values.items() if name not in self.given})

    def with_recipe(self, values: Mapping[str, Any]) -> "Options":
        """A copy with values that a recipe chose, for flags that the user did not give."""
        chosen = tuple(name for name in RECIPE_OPTIONS if name in self.chosen or name in values)
        return Options(vars(self) | dict(values), self.given, self.notes, self.config_file, chosen)

    def to_dataclass[T](self, cls: type[T]) -> T:
        """An instance of a dataclass whose fields are named after flags."""
        return cls(**{field.name: getattr(self, field.name) for field in dataclasses.fields(cls)})  # type: ignore[arg-type]


def data_options(**values: Any) -> Options:
    """Only the flags in DATA_DEFAULTS, for code that reads a data set outside a run."""
    return Options(DATA_DEFAULTS | values, given=tuple(values))
