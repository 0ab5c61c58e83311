"""Load a file's weights into a model. Only the head may differ."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from imtrain.models.inspect import head_layers, last_weighted_layer
from imtrain.models.libraries import adapted_by_timm
from imtrain.system.errors import UserError, some_of

log = logging.getLogger("imtrain")


# Find a model's state among all the tensors of a file, by the model's own names and shapes.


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


# Put a file's weights into a model. Only the head may differ: anything else means another architecture.


NOT_FOR_LOGITS = re.compile(r"aux|loss|criterion|metric|optimizer", re.IGNORECASE)


class Weights(NamedTuple):
    state: dict[str, Tensor]
    """All the file's tensors. The model's are found among them."""
    file: str
    """For messages."""

    def classes_for(self, model: nn.Module) -> int | None:
        """How many classes the stored weights of the model's head are for."""
        head = find_state(self.state, _own_state(model)).state.get(f"{last_weighted_layer(model)}.weight")
        return None if head is None else len(head)


def _own_state(model: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): value for name, value in model.state_dict().items()}


class _Comparison:
    """The model's state against the file's."""

    def __init__(self, model: nn.Module, match: Match, classes: int) -> None:
        self.match, self.own, self.classes = match, _own_state(model), classes
        stored, unsaved = match.state, {plain_name(name) for name, _ in model.named_buffers()}
        # Files from before torch 0.4.1 lack the count of batches.
        self.missing = [name for name in self.own if name not in stored and not name.endswith("num_batches_tracked")]
        self.spare = [name for name in stored if name not in self.own and name not in unsaved]
        self.misfits = [name for name, value in self.own.items() if stored.get(name, value).shape != value.shape]
        self.parts = {self._part(name) for name in self.own}
        self.head_parts = {self._part(f"{plain_name(name)}.weight") for name in head_layers(model, classes)}

    def _part(self, name: str) -> str:
        """The top-level module."""
        return name.removeprefix(self.match.own_prefix).partition(".")[0]

    def _is_in_head(self, name: str) -> bool:
        size = sum(self._part(other) == self._part(name) for other in self.own)
        return self._part(name) in self.head_parts and size <= len(self.own) / 2

    def _continues_the_body(self, name: str) -> bool:
        """As ResNet-34's further blocks do in a ResNet-18, or a `layer5` after `layer4`. A projector does not."""
        part = self._part(name)
        if part in self.parts:
            return not self._is_in_head(name)
        kinds = {each.rstrip("0123456789") for each in self.parts}
        return part.rstrip("0123456789") in kinds and self.match.state[name].ndim > 2

    def _misfit(self, name: str) -> str:
        return f"{name} is {tuple(self.match.state[name].shape)} in the file but {tuple(self.own[name].shape)} here"

    def other_architecture(self) -> str | None:
        if missing := [name for name in self.missing if not self._is_in_head(name)]:
            return f"it lacks {len(missing)} of the model's weights, such as {missing[0]}"
        if spare := list(filter(self._continues_the_body, self.spare)):
            return f"it has {len(spare)} weights that the model lacks, such as {spare[0]}"
        layers = {name.rpartition(".")[0] for name in self.misfits}  # A distilled DeiT has two heads.
        for name in self.misfits:
            found, wanted = self.match.state[name].shape, self.own[name].shape
            if found[1:] != wanted[1:] or wanted[:1] != (self.classes,) or len(layers) > 2:
                return self._misfit(name)
        return None

    def other_head(self) -> str | None:
        """Why the model would not give the file's own logits."""
        if self.misfits:
            return f"{self._misfit(self.misfits[0])}. Its head is for another class count: check --num_classes"
        if self.missing:
            return f"it has no {self.missing[0]}. Fine-tune it first, or give the model that it was saved from"
        if spare := [name for name in self.spare if not NOT_FOR_LOGITS.search(name)]:
            return f"the model lacks its {spare[0]}. Give the model that it was saved from"
        return None


def _modules(names: Iterable[str], depth: int) -> str:
    return some_of(list(dict.fromkeys(".".join(name.split(".")[:depth]) for name in names)))


def _compare(model: nn.Module, weights: Weights, classes: int) -> _Comparison:
    match = find_state(weights.state, _own_state(model))
    comparison = _Comparison(model, match, classes)
    if comparison.other_architecture() and (adapted := adapted_by_timm(model, match.state)):
        second = _Comparison(model, match._replace(state=adapted), classes)
        if not second.other_architecture():
            log.info("timm has fitted %s to this model and size, as it does with published weights.", weights.file)
            return second
    return comparison


def load_weights(model: nn.Module, weights: Weights, classes: int, may_reset_head: bool) -> bool:
    """Returns whether the head was left as it was initialised, because the file has another or none."""
    found, file = _compare(model, weights, classes), weights.file
    if reason := found.other_architecture():
        raise UserError(f"{file} is not for this model: {reason}. Check the architecture.")
    if not may_reset_head and (reason := found.other_head()):
        raise UserError(f"{file} cannot be loaded whole: {reason}.")

    match, reset = found.match, [*found.missing, *found.misfits]
    left_out = [*(match.prefix + name.removeprefix(match.own_prefix) for name in found.spare), *match.others]
    if left_out:
        place = f"below {match.prefix.removesuffix('.')}" if match.prefix else "at the top"
        depth = match.prefix.count(".") + 1
        log.info("The model's weights are %s in %s. Left out: %s", place, file, _modules(left_out, depth))
    if reset:
        log.info("%s has no head for %d classes, so these were reset: %s", file, classes, some_of(reset))
    stored = {name: value for name, value in match.state.items() if name not in found.misfits}
    model.load_state_dict({name: stored.get(plain_name(name), value) for name, value in model.state_dict().items()})
    return bool(reset)
