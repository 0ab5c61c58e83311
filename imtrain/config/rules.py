"""Apply the rules between flags, which are the tables CONFLICTS and REQUIREMENTS in global_utils.py.

Where two flags do not go together, the later one wins and the earlier one is dropped. A flag that is appended to an
experiment script therefore always takes effect. Any other flag that has no effect is an error.
"""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from imtrain.config.options import Options
from imtrain.system.errors import FlagError


class Conflict(NamedTuple):
    """Two flags that set the same thing in different ways, or that contradict each other while `applies` is true."""

    first: str
    second: str
    applies: Callable[[Namespace], object] = lambda opt: True


class Requirement(NamedTuple):
    """Each of `flags` has an effect only while `is_met` is true, which depends on the flags in `depends_on`."""

    flags: Sequence[str]
    depends_on: Sequence[str]
    is_met: Callable[[Namespace], object]
    description: str
    """Completes the message "--flag needs ..."."""


def only_with(required: str, *flags: str) -> Requirement:
    return Requirement(flags, [required], lambda opt: getattr(opt, required), f"--{required}")


def only_without(other: str, *flags: str) -> Requirement:
    return Requirement(flags, [other], lambda opt: not getattr(opt, other), f"a run without --{other}")


def apply_rules(
    args: Options, defaults: Mapping[str, Any], conflicts: Sequence[Conflict], requirements: Sequence[Requirement]
) -> Options:
    values = Namespace(**vars(args))
    position = {name: number for number, name in enumerate(args.given)}
    overridden_by: dict[str, str] = {}
    notes = []

    def is_active(name: str) -> bool:
        return name in position and name not in overridden_by

    def differs_from_default(name: str) -> bool:
        return getattr(values, name) != defaults[name]

    def drop(name: str, later: str) -> None:
        if differs_from_default(name):
            is_turned_off = getattr(args, later) is False
            typed = (
                (later.removeprefix("no_") if later.startswith("no_") else f"no_{later}") if is_turned_off else later
            )
            notes.append(f"--{name} is dropped, because a later flag overrides it (--{typed}).")
        setattr(values, name, defaults[name])
        overridden_by[name] = later

    dropped = -1
    while dropped < len(overridden_by):  # Repeat until a whole pass drops nothing.
        dropped = len(overridden_by)
        for first, second, applies in conflicts:
            if is_active(first) and is_active(second) and applies(values):
                drop(*sorted((first, second), key=position.__getitem__))
        for rule in requirements:
            # When a flag is dropped, the flags that require it count as overridden by the same later flag.
            causes = [overridden_by.get(name, name) for name in rule.depends_on if name in position]
            if causes and not rule.is_met(values):
                latest = max(causes, key=position.__getitem__)
                for name in filter(is_active, rule.flags):
                    if position[name] < position[latest]:
                        drop(name, latest)
    for rule in requirements:
        for name in filter(differs_from_default, rule.flags):
            if not rule.is_met(values):
                raise FlagError(f"--{name} needs {rule.description}.")
    return Options(vars(values), tuple(filter(is_active, args.given)), tuple(notes), args.config_file)
