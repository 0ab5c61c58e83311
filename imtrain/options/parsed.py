"""The options of a run, which cannot be changed once they are parsed."""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any, NoReturn


class Options(argparse.Namespace):
    """An attribute for each flag. `vars(opt)` holds the flags and nothing else."""

    __slots__ = ("given", "notes", "config_file")
    given: tuple[str, ...]
    """The flags that the user set, the latest last."""
    notes: tuple[str, ...]
    """For the log: the flags that a later flag has overruled."""
    config_file: str | None
    """What --config named. Its options are among the others."""

    def __init__(
        self,
        values: Mapping[str, Any],
        given: tuple[str, ...] = (),
        notes: tuple[str, ...] = (),
        config_file: str | None = None,
    ) -> None:
        vars(self).update(values)
        object.__setattr__(self, "given", given)
        object.__setattr__(self, "notes", notes)
        object.__setattr__(self, "config_file", config_file)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"options are read-only. For a copy with another {name}, call opt.replaced({name}=...).")

    __delattr__ = __setattr__

    def __reduce__(self) -> tuple[Any, ...]:
        return Options, (dict(vars(self)), self.given, self.notes, self.config_file)

    def replaced(self, **values: Any) -> "Options":
        """A copy with values that the program has worked out. One that differs no longer counts as the user's."""
        given = tuple(name for name in self.given if name not in values or values[name] == getattr(self, name))
        return Options(vars(self) | values, given, self.notes, self.config_file)

    def filled_from(self, values: Mapping[str, Any]) -> "Options":
        """A copy with these values in place of the defaults. What the user has given stays."""
        return self.replaced(**{name: value for name, value in values.items() if name not in self.given})

    def record[Record](self, kind: type[Record]) -> Record:
        """A dataclass whose fields are named after flags. This is how a module of the package gets its few values."""
        return kind(**{field.name: getattr(self, field.name) for field in dataclasses.fields(kind)})  # type: ignore[arg-type]
