"""argparse, with switches that can be turned off, config files, Python keywords, and a record of who gave what."""

import argparse
import os
from collections.abc import Mapping
from typing import Any, NoReturn

from imtrain.models.model_files import names_python_file
from imtrain.options.config import KEYWORD_OPTIONS, read_config
from imtrain.options.other_scripts import counterpart
from imtrain.options.parsed import Options
from imtrain.options.values import absolute_places
from imtrain.system.errors import FlagError, suggestion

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
        values |= absolute_places(values, values["data_dir"])
        config_file = values.pop("config")
        given = tuple(name for name in self._given_in(argv) if name != "config")
        return Options(values, ("model_argv", *given) if leftovers else given, (), config_file)
