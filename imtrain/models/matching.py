"""Find a model's state among all the tensors of a file, by the model's own names and shapes."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

WRAPPERS = re.compile(r"(?:(?<=\.)|^)(?:module|_orig_mod)\.")  # Of DistributedDataParallel and torch.compile.
AVERAGED = re.compile(r"(?<![a-z])(ema|swa|teacher)(?![a-z])", re.IGNORECASE)


def plain_name(name: str) -> str:
    return WRAPPERS.sub("", name)


def all_tensors(content: Any, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """At any depth, each named by the keys that lead to it. A model that was saved whole gives its state dict."""
    if isinstance(content, Tensor):
        yield prefix.removesuffix("."), content
    elif isinstance(content, dict) and id(content) not in above:
        attributes = getattr(content, "__dict__", {})
        for part in content, *(attributes.get(name) or {} for name in ("_parameters", "_buffers", "_modules")):
            for key, value in part.items():
                yield from all_tensors(value, f"{prefix}{key}.", (*above, id(content)))


class Match(NamedTuple):
    state: dict[str, Tensor]
    """All that stands below `prefix` in the file, named as the model would."""
    prefix: str
    own_prefix: str
    """The part of the model that the file is for, such as `backbone.`. Usually it is for the whole."""
    others: list[str]
    """The file's other tensors."""


def _main_parts(names: list[str]) -> list[str]:
    """The prefixes of the modules that hold most of the model, the outermost first."""
    sizes = Counter(name[: dot.end()] for name in names for dot in re.finditer(r"\.", name))
    return ["", *(prefix for prefix, size in sizes.items() if size > len(names) / 2)]


def find_state(stored: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> Match:
    """Of several copies that fit equally well, the first that is neither an average nor a teacher."""
    stored = {plain_name(name): value for name, value in stored.items()}
    fits: Counter[tuple[str, str]] = Counter()
    for own_prefix in _main_parts(list(own)):
        for name, value in stored.items():
            for start in 0, *(dot.end() for dot in re.finditer(r"\.", name)):
                if (wanted := own.get(own_prefix + name[start:])) is not None:
                    fits[name[:start], own_prefix] += 2 if wanted.shape == value.shape else 1
    prefix, own_prefix = max(fits, key=lambda pair: (fits[pair], not AVERAGED.search(pair[0])), default=("", ""))
    state = {own_prefix + name[len(prefix) :]: value for name, value in stored.items() if name.startswith(prefix)}
    return Match(state, prefix, own_prefix, [name for name in stored if not name.startswith(prefix)])
