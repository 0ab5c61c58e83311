"""Load the tensors of a file into a model. Only the head may differ: any other mismatch means another architecture."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from imtrain.models.inspect import find_head
from imtrain.models.libraries import adapt_with_timm
from imtrain.system.errors import UserError, join_first_few

log = logging.getLogger("imtrain")

WRAPPER_PREFIXES = re.compile(r"(?:(?<=\.)|^)(?:module|_orig_mod)\.")  # Added by DDP and torch.compile.
SECONDARY_COPY = re.compile(r"(?<![a-z])(ema|swa|teacher)(?![a-z])", re.IGNORECASE)
TRAINING_ONLY = re.compile(r"aux|loss|criterion|metric|optimizer", re.IGNORECASE)  # These do not affect the logits.


class Weights(NamedTuple):
    """The tensors of a file."""

    state: dict[str, Tensor]
    """All tensors by name. A file from another tool may contain more than the model's state dict."""
    file: str
    """The path, for messages."""
    has_exact_names: bool = False
    """True if `state` is a model's state dict and nothing else, as in imtrain's checkpoints and exports."""

    def classes_for(self, model: nn.Module) -> int | None:
        """Return the number of classes of the stored head, or None if the file has no weights for the model's head."""
        if not (head := find_head(model)):
            return None
        name, layer = head.popitem()
        match = _compare(model, self, len(layer.weight)).match
        stored = match.state.get(match.normalise(f"{name}.weight"))
        return None if stored is None else len(stored)


def load_weights(model: nn.Module, weights: Weights, classes: int, may_reset_head: bool) -> bool:
    """Load the weights, and return True if the head keeps its initial values because the file has no matching head."""
    comparison, file = _compare(model, weights, classes), weights.file
    if reason := comparison.backbone_mismatch():
        adapted = adapt_with_timm(model, comparison.match.state)
        comparison = _Comparison(model, comparison.match._replace(state=adapted or {}), classes)
        if not adapted or comparison.backbone_mismatch():
            raise UserError(f"{file} does not match this model: {reason}. Check the architecture.")
        log.info("timm adapted %s to this model and image size, as it does for pretrained weights.", file)
    if not may_reset_head and (reason := comparison.head_mismatch()):
        raise UserError(f"{file} cannot be loaded completely: {reason}.")

    match = comparison.match
    _log_ignored(match, comparison.unexpected, file)
    if reset := [*comparison.missing, *comparison.wrong_shape]:
        log.info("%s has no head for %d classes, so these were reset: %s", file, classes, join_first_few(reset))
    stored = {name: value for name, value in match.state.items() if name not in comparison.wrong_shape}
    model.load_state_dict({key: stored.get(match.normalise(key), value) for key, value in model.state_dict().items()})
    return bool(reset)


# Matching the keys of a file to those of the model


def all_tensors(content: Any, prefix: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of nested dicts, named by their dotted key paths. A pickled module yields its state dict."""
    if isinstance(content, Tensor):
        yield prefix.removesuffix("."), content
    elif isinstance(content, dict) and id(content) not in parents:
        attributes = getattr(content, "__dict__", {})
        for items in content, *(attributes.get(name) or {} for name in ("_parameters", "_buffers", "_modules")):
            for key, value in items.items():
                yield from all_tensors(value, f"{prefix}{key}.", (*parents, id(content)))


class _KeyMatch(NamedTuple):
    """How the keys of a file correspond to those of a model. The defaults mean that they are the same."""

    state: dict[str, Tensor]
    """The file's tensors under `file_prefix`, renamed to the model's normalised keys."""
    normalise: Callable[[str], str] = lambda key: key
    file_prefix: str = ""
    model_prefix: str = ""
    """The submodule that the file is for, such as `backbone.`. It is empty for the whole model."""
    other_keys: tuple[str, ...] = ()
    """The file's keys outside `file_prefix`."""


def _strip_wrappers(key: str) -> str:
    return WRAPPER_PREFIXES.sub("", key)


def _prefixes(key: str) -> list[str]:
    """For `a.b.c`, return the empty prefix, `a.` and `a.b.`."""
    return ["", *(key[: dot.end()] for dot in re.finditer(r"\.", key))]


def _match_keys(stored: Mapping[str, Tensor], model: nn.Module) -> _KeyMatch:
    """Find the prefixes in the file and in the model under which most names and shapes agree.

    If several copies of the model match equally well, the first that is not an EMA or a teacher is used.
    """
    stored = {_strip_wrappers(key): value for key, value in stored.items()}
    expected = {_strip_wrappers(key): value for key, value in model.state_dict().items()}
    # The file may be for the whole model, or for a submodule with more than half of its tensors.
    tensor_counts = Counter(prefix for key in expected for prefix in _prefixes(key))
    model_prefixes = [prefix for prefix, count in tensor_counts.items() if count > len(expected) / 2]
    votes: Counter[tuple[str, str]] = Counter()
    for model_prefix in model_prefixes:
        for key, value in stored.items():
            for file_prefix in _prefixes(key):
                if (target := expected.get(model_prefix + key.removeprefix(file_prefix))) is not None:
                    votes[file_prefix, model_prefix] += 2 if target.shape == value.shape else 1
    file_prefix, model_prefix = max(
        votes, key=lambda pair: (votes[pair], not SECONDARY_COPY.search(pair[0])), default=("", "")
    )
    state = {
        model_prefix + key.removeprefix(file_prefix): x for key, x in stored.items() if key.startswith(file_prefix)
    }
    other_keys = tuple(key for key in stored if not key.startswith(file_prefix))
    return _KeyMatch(state, _strip_wrappers, file_prefix, model_prefix, other_keys)


def _log_ignored(match: _KeyMatch, unexpected: list[str], file: str) -> None:
    ignored = [*(match.file_prefix + key.removeprefix(match.model_prefix) for key in unexpected), *match.other_keys]
    if ignored:
        location = f"under {match.file_prefix.removesuffix('.')}" if match.file_prefix else "at the top level"
        depth = match.file_prefix.count(".") + 1
        modules = dict.fromkeys(".".join(key.split(".")[:depth]) for key in ignored)
        log.info("The model's weights are %s in %s. Ignored: %s", location, file, join_first_few(list(modules)))


# Checking that the tensors fit


class _Comparison:
    """The differences between a model's state dict and the matched tensors of a file."""

    def __init__(self, model: nn.Module, match: _KeyMatch, classes: int) -> None:
        self.match, self.classes = match, classes
        self.expected = {match.normalise(key): value for key, value in model.state_dict().items()}
        stored = match.state
        buffers = {match.normalise(key) for key, _ in model.named_buffers()}  # This includes non-persistent ones.
        # Files from before torch 0.4.1 have no num_batches_tracked.
        self.missing = [key for key in self.expected if key not in stored and not key.endswith("num_batches_tracked")]
        self.unexpected = [key for key in stored if key not in self.expected and key not in buffers]
        self.wrong_shape = [key for key, value in self.expected.items() if stored.get(key, value).shape != value.shape]
        self.tensor_counts = Counter(map(self._top_module, self.expected))
        # A top-level module with the classifier in it counts as the head, unless it holds most of the model.
        with_classifier = {self._top_module(match.normalise(f"{name}.weight")) for name in find_head(model, classes)}
        self.head_modules = {name for name in with_classifier if self.tensor_counts[name] <= len(self.expected) / 2}
        self.missing_in_backbone = [key for key in self.missing if self._top_module(key) not in self.head_modules]

    def _top_module(self, key: str) -> str:
        return key.removeprefix(self.match.model_prefix).partition(".")[0]

    def _extends_backbone(self, key: str) -> bool:
        """Tell a deeper network's key (ResNet-34's extra blocks, or a `layer5`) from an add-on such as a projector."""
        module = self._top_module(key)
        if module in self.tensor_counts:
            return module not in self.head_modules
        unnumbered = {name.rstrip("0123456789") for name in self.tensor_counts}
        return module.rstrip("0123456789") in unnumbered and self.match.state[key].ndim > 2

    def _describe_shapes(self, key: str) -> str:
        stored, expected = tuple(self.match.state[key].shape), tuple(self.expected[key].shape)
        return f"{key} is {stored} in the file but {expected} in the model"

    def backbone_mismatch(self) -> str | None:
        """Return why the file is for another architecture, or None if at most the head differs."""
        if missing := self.missing_in_backbone:
            return f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}"
        if extra := list(filter(self._extends_backbone, self.unexpected)):
            return f"it has {len(extra)} tensors that the model lacks, such as {extra[0]}"
        layers = {key.rpartition(".")[0] for key in self.wrong_shape}
        for key in self.wrong_shape:
            stored, expected = self.match.state[key].shape, self.expected[key].shape
            # Only the number of classes may differ, in at most two layers: a distilled DeiT has two heads.
            if stored[1:] != expected[1:] or expected[:1] != (self.classes,) or len(layers) > 2:
                return self._describe_shapes(key)
        return None

    def head_mismatch(self) -> str | None:
        """Return why the loaded model would not reproduce the saved model's logits, or None if it would."""
        if self.wrong_shape:
            shapes = self._describe_shapes(self.wrong_shape[0])
            return f"{shapes}. Its head has another number of classes: check --num_classes"
        if self.missing:
            return f"it has no {self.missing[0]}. Fine-tune it first, or use the architecture that it was saved from"
        if extra := [key for key in self.unexpected if not TRAINING_ONLY.search(key)]:
            return f"the model has no {extra[0]}. Use the architecture that the file was saved from"
        return None


def _compare(model: nn.Module, weights: Weights, classes: int) -> _Comparison:
    if weights.has_exact_names:
        comparison = _Comparison(model, _KeyMatch(weights.state), classes)
        # Backbone keys are missing if --arch names a wrapper around the saved model. Only then are keys matched.
        if not comparison.missing_in_backbone:
            return comparison
    return _Comparison(model, _match_keys(weights.state, model), classes)
