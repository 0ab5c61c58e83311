"""How flags depend on each other. The rules themselves are tables in global_utils.py.

One principle serves both kinds of rule: where two flags do not go together, the later one wins, and the earlier one is
dropped. So a flag that is added to an experiment script always has its effect. Only a flag that nothing after it has
overruled, and that still has no effect, is an error.
"""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from imtrain.config.options import Options
from imtrain.system.errors import FlagError


class Need(NamedTuple):
    """Each of `flags` has an effect only while `is_met`, which looks at the `deciding` flags."""

    flags: Sequence[str]
    deciding: Sequence[str]
    is_met: Callable[[Namespace], object]
    wording: str
    """Completes "--flag needs ..."."""


class Clash(NamedTuple):
    """Two flags that say the same thing in different ways, or contradict each other while `applies`."""

    first: str
    second: str
    applies: Callable[[Namespace], object] = lambda opt: True


def needs_flag(deciding: str, *flags: str) -> Need:
    """The usual case: `flags` have an effect only if `deciding` is on."""
    return Need(flags, [deciding], lambda opt: getattr(opt, deciding), f"--{deciding}")


def needs_no_flag(deciding: str, *flags: str) -> Need:
    return Need(flags, [deciding], lambda opt: not getattr(opt, deciding), f"a run without --{deciding}")


class _Ruling:
    def __init__(self, opt: Options, defaults: Mapping[str, Any]) -> None:
        self.values, self.defaults = Namespace(**vars(opt)), defaults
        self.place = {name: place for place, name in enumerate(opt.given)}
        self.overruled_by: dict[str, str] = {}
        self.notes: list[str] = []

    def stands(self, name: str) -> bool:
        return name in self.place and name not in self.overruled_by

    def is_changed(self, name: str) -> bool:
        return getattr(self.values, name) != self.defaults[name]

    def drop(self, name: str, later: str) -> None:
        if self.is_changed(name):
            self.notes.append(f"--{name} is dropped, as a later flag has overruled it (--{later}).")
        setattr(self.values, name, self.defaults[name])
        self.overruled_by[name] = later

    def settle_clash(self, clash: Clash) -> None:
        if self.stands(clash.first) and self.stands(clash.second) and clash.applies(self.values):
            earlier, later = sorted((clash.first, clash.second), key=self.place.__getitem__)
            self.drop(earlier, later)

    def settle_need(self, need: Need) -> None:
        # A flag that was dropped takes the flags that need it along, in the name of the flag that overruled it.
        deciding = [self.overruled_by.get(name, name) for name in need.deciding if name in self.place]
        if deciding and not need.is_met(self.values):
            latest = max(deciding, key=self.place.__getitem__)
            for name in filter(self.stands, need.flags):
                if self.place[name] < self.place[latest]:
                    self.drop(name, latest)


def apply_rules(opt: Options, defaults: Mapping[str, Any], clashes: Sequence[Clash], needs: Sequence[Need]) -> Options:
    ruling, dropped = _Ruling(opt, defaults), -1
    while dropped < len(ruling.overruled_by):  # Until a whole round drops nothing.
        dropped = len(ruling.overruled_by)
        for clash in clashes:
            ruling.settle_clash(clash)
        for need in needs:
            ruling.settle_need(need)
    for need in needs:
        for name in filter(ruling.is_changed, need.flags):
            if not need.is_met(ruling.values):
                raise FlagError(f"--{name} needs {need.wording}.")
    return Options(vars(ruling.values), tuple(filter(ruling.stands, opt.given)), tuple(ruling.notes), opt.config_file)
