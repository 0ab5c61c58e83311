"""Find the weights in a file's content, and put them into a model."""

import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from imtrain.models.layers import last_weighted_layer
from imtrain.system.errors import UserError

log = logging.getLogger("imtrain")
WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")


class Weights(NamedTuple):
    state: dict[str, Tensor]
    file: str
    """For messages."""

    @classmethod
    def found_in(cls, content: dict[str, Any], file: Path | str) -> "Weights":
        """The state dict in a file's content, without the prefixes that wrappers add."""
        state = next((content[key] for key in ("state_dict", "model") if isinstance(content.get(key), dict)), content)
        tensors = {_plain_name(str(name)): value for name, value in state.items() if isinstance(value, Tensor)}
        return cls(tensors, str(file))

    def classes_for(self, model: nn.Module) -> int | None:
        """How many classes the stored weights of the model's head are for."""
        head = self.state.get(f"{last_weighted_layer(model)}.weight")
        return None if head is None else len(head)


def _plain_name(name: str) -> str:
    return WRAPPER_PREFIXES.sub("", name)


def load_weights(model: nn.Module, weights: Weights, classes: int, may_reset_head: bool) -> bool:
    """Load every weight of the model, except that a head of another size may be left as it was initialised.

    Returns whether it was.
    """
    stored, file, current = weights.state, weights.file, model.state_dict()
    own_name = {_plain_name(name): name for name in current}
    # Files from before torch 0.4.1 lack the count of batches.
    if missing := [name for name in own_name if name not in stored and not name.endswith("num_batches_tracked")]:
        raise UserError(
            f"{file} lacks {len(missing)} of the model's weights, such as {missing[0]}. Check the architecture."
        )
    # Spare weights mean another architecture, such as ResNet-34's in a ResNet-18. Side heads are not built.
    if spare := [name for name in stored if name not in own_name and not name.lower().startswith("aux")]:
        raise UserError(
            f"{file} has {len(spare)} weights that the model lacks, such as {spare[0]}. Check the architecture."
        )

    loaded = {own_name[name]: stored[name] for name in own_name if name in stored}
    misfits = [name for name, value in loaded.items() if value.shape != current[name].shape]
    layers = {name.rpartition(".")[0] for name in misfits}
    for name in misfits:
        found, wanted = tuple(loaded.pop(name).shape), tuple(current[name].shape)
        # A distilled DeiT has two heads.
        is_head = found[1:] == wanted[1:] and wanted[:1] == (classes,) and len(layers) <= 2
        mismatch = f"{name} is {found} in {file} but {wanted} in the model."
        if not is_head:
            raise UserError(f"{mismatch} Check the architecture.")
        if not may_reset_head:
            raise UserError(f"{mismatch} Its head is for another class count: check the data and --num_classes.")
    if misfits:
        log.info("The head in %s is for another class count, so it was reset: %s", file, ", ".join(misfits))
    model.load_state_dict(current | loaded)
    return bool(misfits)
