"""Heads, stages, freezing, layer-wise learning rate decay and gradient checkpointing."""

import pytest
import timm
import timm.optim
import torch
import torchvision
from helpers import difference, train

from global_utils import parse_cmd_options
from imtrain.models.build import enable_grad_checkpointing
from imtrain.models.inspect import find_stages, head_input, lr_scales
from imtrain.training.optimizers import get_optimizer


@pytest.mark.parametrize(
    ("name", "count", "in_stem", "in_first", "head"),
    [
        ("resnet18", 4, "bn1.weight", "layer1.1.bn2.bias", "fc"),
        ("resnet101", 4, "conv1.weight", "layer1.2.conv3.weight", "fc"),
        ("vit_b_32", 12, "encoder.pos_embedding", "encoder.layers.encoder_layer_0.ln_1.bias", "heads.head"),
        ("timm:test_vit", 6, "pos_embed", "blocks.0.mlp.fc2.weight", "head"),
        ("timm:convnext_atto", 4, "stem.1.bias", "stages.0.blocks.1.gamma", "head.fc"),
        ("timm:efficientnet_b0", 8, "bn1.bias", "blocks.0.0.se.conv_reduce.bias", "classifier"),
        ("timm:swin_tiny_patch4_window7_224", 4, "patch_embed.norm.bias", "layers.0.blocks.1.norm1.bias", "head.fc"),
    ],
)
def test_the_stages_of_library_models(name, count, in_stem, in_first, head):
    with torch.device("cpu" if ":" in name else "meta"):
        model = timm.create_model(name[5:]) if ":" in name else torchvision.models.get_model(name)
    found = find_stages(model, 1000)
    assert (len(found.stages), found.head) == (count, [f"{head}.weight", f"{head}.bias"])
    assert in_stem in found.stem and in_first in found.stages[0]


def test_embeddings_come_from_the_head_that_runs_wherever_it_was_registered():
    layers = {"head": torch.nn.Linear(5, 3), "body": torch.nn.Linear(4, 5), "aux": torch.nn.Linear(4, 3)}
    model, inputs = torch.nn.ModuleDict(layers), torch.randn(2, 4)
    model.forward = lambda x: model.head(model.body(x))
    assert torch.equal(head_input(model, inputs, 3), model.body(inputs))


@pytest.mark.parametrize("name", ["test_vit", "resnet18", "convnext_atto"])
def test_layer_decay_and_weight_decay_groups_match_timm(name):
    model = timm.create_model(name, num_classes=3)
    theirs = timm.optim.param_groups_layer_decay(
        model, 0.1, model.no_weight_decay() if "vit" in name else (), layer_decay=0.7
    )
    opt = parse_cmd_options(["--wd", "0.1"])
    ours = get_optimizer(model, opt, lr_scale=lr_scales(model, 3, 0.7, 1).get).param_groups
    expected, found = (
        {w: (g["lr_scale"], g["weight_decay"]) for g in groups for w in g["params"]} for groups in (theirs, ours)
    )
    assert found == expected and (name != "test_vit" or found[model.pos_embed][1] == 0)


@pytest.fixture
def resnet(base, tmp_path):
    torch.manual_seed(0)
    torch.save(
        state := timm.create_model("test_resnet", num_classes=3, zero_init_last=False).state_dict(), tmp_path / "w"
    )
    return state, [*base, "--arch", "timm:test_resnet", "--load_parameters_from", tmp_path / "w", "--recipe", "scratch"]


@pytest.mark.parametrize(("setting", "changing"), [("2", ("layer3", "layer4", "fc")), ("backbone", ("fc",))])
def test_frozen_parameters_and_batch_norm_buffers_do_not_change(resnet, out, setting, changing):
    before, flags = resnet
    after = train(out, *flags, "--freeze", setting, "--epochs", 2, "--ema").weights
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed == [name for name in before if name.startswith(changing)]


def test_each_layers_update_is_scaled_by_its_learning_rate_multiplier(resnet, tmp_path):
    before, flags = resnet
    flags += ["--batch_size", 45]
    plain = train(tmp_path / "plain", *flags).weights
    scaled = train(tmp_path / "scaled", *flags, "--layer_decay", 0.5, "--head_lr_scale", 3).weights
    for name, scale in ("fc.weight", 3), ("layer4.0.conv1.weight", 0.5), ("layer3.0.bn1.bias", 0.25):
        torch.testing.assert_close(scaled[name] - before[name], scale * (plain[name] - before[name]))


def saved_bytes(model):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
        model.train()(torch.zeros(4, 3, 32, 32))
    return sum(kept)


def test_grad_checkpointing_saves_memory_and_gives_the_same_weights(base, tmp_path):
    flags = [*base, "--arch", "timm:test_vit", "--input_image_size", 32, "--model_kwargs", "drop_path_rate=0.2"]
    assert (
        difference(train(tmp_path / "a", *flags, "--grad_checkpointing").weights, train(tmp_path / "b", *flags).weights)
        < 1e-6
    )
    model = timm.create_model("test_vit", img_size=32)
    without_checkpointing = saved_bytes(model)
    enable_grad_checkpointing(model)
    assert saved_bytes(model) < without_checkpointing / 2
