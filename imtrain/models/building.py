"""The model that a run starts from: built, initialised or loaded, the same on all ranks, and on its device."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from imtrain.cluster.interface import Cluster
from imtrain.models.architecture import Architecture
from imtrain.models.layers import initialise, set_batch_norm
from imtrain.models.libraries import published_settings
from imtrain.models.placing import place_model
from imtrain.models.stages import recompute_activations
from imtrain.models.weights import Weights, load_weights
from imtrain.system.errors import UserError
from imtrain.system.sizes import Size

log = logging.getLogger("imtrain")


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    pretrained: bool
    weight_init: str
    strict_load: bool
    evaluate_only: bool
    grad_checkpointing: bool
    bn_momentum: float | None


class Built(NamedTuple):
    model: nn.Module
    has_new_head: bool
    """Whether the head has not come from the weights."""


def build_model(
    architecture: Architecture,
    flags: ModelFlags,
    weights: Weights | None,
    sizes: Iterable[Size],
    cluster: Cluster,
    options: Mapping[str, Any],
) -> Built:
    """In fp32. `weights` take the place of published ones. `options` are for a model file that asks for `opt`."""
    classes, is_published = architecture.num_classes, flags.pretrained and weights is None
    model = architecture.build(options, pretrained=is_published)
    has_new_head = True
    if not is_published:
        initialise(model, flags.weight_init)
    elif has_new_head := (published := published_settings(architecture.arch)["num_classes"]) != classes:
        log.info("The published head is for %d classes, so it was reset for %d.", published, classes)
    if weights is not None:
        has_new_head = load_weights(
            model, weights, classes, may_reset_head=not (flags.strict_load or flags.evaluate_only)
        )
    set_batch_norm(model, momentum=flags.bn_momentum)
    if cluster.size > 1:
        model.load_state_dict(cluster.on_main(model.state_dict))
    if (outputs := place_model(model, cluster.device, sizes)) != classes:
        raise UserError(f"the model has {outputs} outputs for {classes} classes. Make it use num_classes.")
    if flags.grad_checkpointing and not flags.evaluate_only:
        recompute_activations(model)
    return Built(model, has_new_head)
