"""torchvision's models, and what is known about published weights."""

from typing import Any

from torch import nn

from imtrain.models.cifar_resnet import BLOCKS_PER_STAGE
from imtrain.models.layers import Place, last_weighted_layer
from imtrain.models.model_files import names_python_file
from imtrain.models.timm_models import TIMM, timm_settings
from imtrain.system.errors import UserError, suggestion
from imtrain.system.sizes import Size


def torchvision_builder(arch: str) -> Any:
    import torchvision.models

    known = torchvision.models.list_models(torchvision.models)
    if arch not in known:
        raise UserError(
            f"unknown architecture {arch}.{suggestion(arch, [*known, *BLOCKS_PER_STAGE])} "
            "Give a torchvision name, timm:NAME, cifar_resnet20, cifar_resnet56 or file.py:Name."
        )
    return torchvision.models.get_model_builder(arch)


def build_torchvision(
    arch: str, num_classes: int, size: Size, pretrained: bool, arguments: dict[str, Any]
) -> nn.Module:
    build = torchvision_builder(arch)
    has_side_heads = arch in ("googlenet", "inception_v3")
    if has_side_heads:
        # Their pretrained weights switch these on, and a checkpoint must rebuild the same network without them.
        arguments = {"transform_input": True, "init_weights": not pretrained} | arguments
    if pretrained:
        model = build(weights="DEFAULT", **arguments)
        _resize_head(model, num_classes)
    else:
        if arch.startswith("vit_"):
            arguments = {"image_size": size.height} | arguments
        model = build(num_classes=num_classes, **arguments)
    if has_side_heads:
        model.aux_logits = False
        model.aux1 = model.aux2 = model.AuxLogits = None
    return model


def _resize_head(model: nn.Module, num_classes: int) -> None:
    name = last_weighted_layer(model)
    assert name is not None
    head, (parent, attribute) = model.get_submodule(name), Place.of(model, name)
    if isinstance(head, nn.Linear) and head.out_features != num_classes:
        setattr(parent, attribute, nn.Linear(head.in_features, num_classes))
    elif isinstance(head, nn.Conv2d) and head.out_channels != num_classes:
        setattr(parent, attribute, nn.Conv2d(head.in_channels, num_classes, 1))


def published_settings(arch: str) -> dict[str, Any]:
    """The class count and preprocessing of an architecture's published weights, by flag name."""
    if arch.startswith(TIMM):
        if settings := timm_settings(arch):
            return settings
    elif arch not in BLOCKS_PER_STAGE and not names_python_file(arch):
        return _torchvision_settings(arch)
    raise UserError(f"{arch} has no published weights. Give a file of weights in place of the pretrained flag.")


def _torchvision_settings(arch: str) -> dict[str, Any]:
    import torchvision.models

    weights = torchvision.models.get_model_weights(torchvision_builder(arch)).DEFAULT
    view = weights.transforms()
    size, resized = view.crop_size[0], view.resize_size[0]
    return {
        "num_classes": len(weights.meta["categories"]),
        "input_image_size": size,
        # A hair less, so that rounding size / crop down gives the published side again.
        "input_image_crop": min(1, size / (resized + 1e-6)),
        "interpolation": getattr(view.interpolation, "value", view.interpolation),
        "mean": list(view.mean),
        "std": list(view.std),
    }
