"""Loading weights that imtrain or other tools saved, and importing users' model files."""

import argparse
import collections
import enum
import functools
import os
import pathlib
import subprocess
import zipfile

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import difference, launch, put_text, tool, train
from nets import Net
from torch import nn

from imtrain.models.tensor_files import DamagedFileError, read_tensor_file
from imtrain.models.weights import Weights, load_weights
from imtrain.results.checkpoint import read_weights
from imtrain.system.errors import UserError

VIT = "test_vit.r160_in1k"


class Settings(dict):
    """A dict subclass, like Lightning's AttributeDict."""


class Mode(enum.Enum):
    FAST = 1


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def save_and_load(model, content, tmp_path, classes=3, may_reset_head=False, **save_options):
    torch.save(content, tmp_path / "w.pth", **save_options)
    return load_weights(model, read_weights(tmp_path / "w.pth").weights, classes, may_reset_head)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: {
            "args": argparse.Namespace(out=pathlib.Path("x"), mode=Mode.FAST),
            "state_dict_ema": Net(3).state_dict(),
            "state_dict": net.state_dict(),
        },
        lambda net: [
            net.state_dict(),
            {"new": functools.partial(torch.optim.Adam, lr=1), "last": collections.deque([1, 2])},
        ],
        lambda net: {
            "net": net.state_dict(),
            "optimizer": torch.optim.SGD(net.parameters()),
            "log": collections.defaultdict(list, a=[1]),
        },
        lambda net: prefixed("teacher.", Net(3).state_dict()) | prefixed("student.", net.state_dict()),
        lambda net: {"best": np.float64(0.5), "losses": np.ones(3), "model_state_dict": net.state_dict()},
        lambda net: {
            "hyper_parameters": Settings(lr=1),
            "state_dict": prefixed("net.", net.state_dict()) | {"loss.weight": torch.ones(3)},
        },
        lambda net: {
            "state": {"nets": {"mine": prefixed("module.", net.state_dict())}},
            "optimizer": {"state": {0: {"step": torch.ones(())}}},
        },
        lambda net: {
            "state_dict": prefixed("module.encoder_q.", net.state_dict())
            | prefixed("module.encoder_k.", Net(3).state_dict())
        },
    ],
)
def test_the_state_dict_is_found_under_any_prefix(tmp_path, wrap, is_zip):
    source, model = Net(3), Net(3)
    assert not save_and_load(model, wrap(source), tmp_path, _use_new_zipfile_serialization=is_zip)
    assert difference(model.state_dict(), source.state_dict()) == 0


def test_weights_are_extracted_from_a_pickled_model(tmp_path):
    source, model = Net(3), Net(3)
    assert not save_and_load(model, source, tmp_path) and difference(model.state_dict(), source.state_dict()) == 0


def test_an_intact_file_that_cannot_be_read_safely_is_not_reported_as_damaged(tmp_path):
    torch.save({}, tmp_path / "script.pt")  # torch cannot write TorchScript, but still recognises it.
    with zipfile.ZipFile(tmp_path / "script.pt", "a") as archive:
        archive.writestr("script/constants.pkl", b"")
    with pytest.raises(RuntimeError, match="TorchScript"):
        torch.load(tmp_path / "script.pt")
    torch.save(Net(3).state_dict(), tmp_path / "legacy.pt", pickle_protocol=4, _use_new_zipfile_serialization=False)
    torch.save(nn.Linear(2, 2), tmp_path / "legacy_module.pt", _use_new_zipfile_serialization=False)
    torch.save(Net(3).state_dict(), tmp_path / "newer.pt", pickle_protocol=4)
    for file in tmp_path.iterdir():
        with pytest.raises(UserError, match="save only its state dict"):
            read_weights(file)


@pytest.mark.parametrize("protocol", [2, 3])
def test_the_legacy_format_gives_the_saved_tensors(tmp_path, protocol):
    shared = torch.arange(24.0).reshape(4, 6)
    content = {"shared": shared, "view": shared[1:, ::2].T, "empty": torch.zeros(0), "scalar": torch.tensor(7)}
    for dtype in torch.half, torch.bfloat16, torch.double, torch.uint8, torch.int32, torch.bool:
        content |= {f"{dtype}{length}": torch.arange(length).to(dtype) for length in range(1, 300, 20)}
    torch.save(content, tmp_path / "w.pth", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_tensor_file(tmp_path / "w.pth").content, content, rtol=0, atol=0)


def test_a_legacy_file_truncated_anywhere_is_reported_as_damaged(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "w.pth", _use_new_zipfile_serialization=False)
    intact = (tmp_path / "w.pth").read_bytes()
    for length in range(len(intact)):
        (tmp_path / "w.pth").write_bytes(intact[:length])
        with pytest.raises(DamagedFileError):
            read_tensor_file(tmp_path / "w.pth")


@pytest.mark.parametrize("is_zip", [True, False])
def test_nothing_in_a_file_is_run(tmp_path, is_zip):
    class Touch:
        def __reduce__(self):
            return subprocess.call, (["touch", str(tmp_path / "ran")],)

    content = {"model": Net(3).state_dict(), "extra": Touch()}
    assert not save_and_load(Net(3), content, tmp_path, _use_new_zipfile_serialization=is_zip)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_that_calls_a_module_that_torch_blocks_is_rejected(tmp_path, is_zip):
    class MakeFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="mkdir"):
        save_and_load(Net(3), {"extra": MakeFolder()}, tmp_path, _use_new_zipfile_serialization=is_zip)
    assert not (tmp_path / "ran").exists()


def exact(model):
    return Weights(model.state_dict(), "latest.pth", has_exact_names=True)


def test_exact_names_are_used_as_they_are():
    def build():  # Key matching would drop `module.`, and so confuse the two networks.
        return nn.ModuleDict({"module": nn.ModuleDict({"net": Net(3)}), "net": Net(3)})

    source, model = build(), build()
    assert not load_weights(model, exact(source), 3, may_reset_head=False)
    assert difference(model.state_dict(), source.state_dict()) == 0


def test_exact_names_allow_another_number_of_classes():
    source, model = Net(7), Net(3)
    assert exact(source).classes_for(model) == 7
    assert load_weights(model, exact(source), 3, may_reset_head=True)
    assert torch.equal(model.second[0].weight, source.second[0].weight)
    with pytest.raises(UserError, match="--num_classes"):
        load_weights(model, exact(source), 3, may_reset_head=False)


def test_exact_names_allow_another_image_size():
    source, model = timm.create_model(VIT), timm.create_model(VIT, img_size=32)
    assert not load_weights(model, exact(source), 1000, may_reset_head=False)
    assert torch.equal(model.pos_embed, timm.layers.resample_abs_pos_embed(source.pos_embed, (2, 2)))


def test_exact_names_allow_adding_or_removing_a_wrapper():
    source, wrapper, model = Net(3), nn.ModuleDict({"backbone": Net(3)}), Net(3)
    assert exact(source).classes_for(wrapper) == 3
    assert not load_weights(wrapper, exact(source), 3, may_reset_head=False)
    assert not load_weights(model, exact(wrapper), 3, may_reset_head=False)
    assert difference(model.state_dict(), source.state_dict()) == 0
    with pytest.raises(UserError, match="Check the architecture"):
        load_weights(Net(3, width=4), exact(source), 3, may_reset_head=True)


@pytest.mark.parametrize("head", [nn.Identity(), nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 5))])
def test_a_backbone_loads_without_its_head_and_the_log_says_so(tmp_path, caplog, head):
    source, model = Net(3), Net(3)
    source.head, source.predictor = head, nn.Linear(5, 5)
    with caplog.at_level("INFO", "imtrain"):
        assert save_and_load(
            model, {"student": prefixed("backbone.", source.state_dict())}, tmp_path, may_reset_head=True
        )
    assert torch.equal(model.second[0].weight, source.second[0].weight)
    assert "student.backbone.predictor" in caplog.text and "reset: head.weight, head.bias" in caplog.text
    with pytest.raises(UserError, match="no head.weight"):
        save_and_load(model, source.state_dict(), tmp_path)


def test_a_file_loads_into_the_backbone_of_a_wrapper_model(tmp_path):
    model, source = nn.ModuleDict({"backbone": Net(3), "out": nn.Linear(3, 3)}), Net(3)
    assert save_and_load(model, source.state_dict(), tmp_path, may_reset_head=True)
    assert difference(model["backbone"].state_dict(), source.state_dict()) == 0


def stack(depth):
    return nn.Sequential(*(nn.Conv2d(3, 3, 3) for _ in range(depth)), nn.Flatten(), nn.Linear(3, 1000))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (torchvision.models.resnet18, torchvision.models.resnet34),
        (torchvision.models.resnet34, torchvision.models.resnet18),
        (lambda: Net(1000), lambda: Net(1000, width=4)),
        (lambda: stack(2), lambda: stack(3)),
        (lambda: timm.create_model(VIT), lambda: timm.create_model(VIT, patch_size=32)),
        (lambda: timm.create_model(VIT), lambda: timm.create_model(VIT, depth=7)),
    ],
)
def test_a_wrong_architecture_is_rejected(tmp_path, ours, theirs):
    with pytest.raises(UserError, match="Check the architecture"):
        save_and_load(ours(), {"model": theirs().state_dict()}, tmp_path, 1000, may_reset_head=True)


def test_a_timm_pretrained_tag_brings_its_preprocessing_and_timms_resampling(base, tmp_path, out):
    torch.save(timm.create_model(VIT, num_classes=3).state_dict(), file := tmp_path / "w.pth")
    expected = timm.create_model(
        VIT, True, pretrained_cfg_overlay={"file": file, "num_classes": 3}, num_classes=3, img_size=(32, 64)
    )
    flags = [*base, "--input_image_size", "32x64", "--lr", 0, "--recipe", "scratch"]
    run = train(out, *flags, "--arch", f"timm:{VIT}", "--load_parameters_from", file)
    assert difference(run.weights, expected.state_dict()) == 0
    assert (run.options["mean"], run.options["interpolation"], run.options["input_image_crop"]) == (
        [0.5] * 3,
        "bicubic",
        0.95,
    )
    flags += ["--teacher_input_image_size", "32x64"]
    losses = [
        train(
            tmp_path / str(n), *flags, "--teacher_arch", f"timm:{name}", "--teacher_load_parameters_from", weights
        ).column("logit_loss")
        for n, (name, weights) in enumerate([(VIT, file), (VIT, out / "latest.pth"), ("test_vit", file)])
    ]
    assert losses[0] == losses[1] != losses[2]


MODEL = """from torch import nn
{top}
class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, width(), 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.side, self.head = nn.Linear(width(), num_classes), nn.Linear(width(), num_classes)
    def forward(self, x):
        {late}
        x = self.body(x)
        return {result}
"""


@pytest.mark.parametrize(
    ("file", "helpers", "top", "late", "result"),
    [
        ("net.py", ["utils/sizes.py"], "from utils.sizes import width", "pass", "self.head(x)"),
        ("net.py", ["sizes.py"], "from .sizes import width", "pass", "x, self.head(x)"),
        (
            "src/models/net.py",
            ["src/__init__.py", "src/models/__init__.py", "src/utils.py"],
            "from ..utils import width",
            "pass",
            "{'side': self.side(x), 'logits': self.head(x)}",
        ),
        (
            "models/net.py",
            ["models/__init__.py", "models/sizes.py", "utils.py"],
            "from models.sizes import width",
            "from utils import width",
            "self.head(x)",
        ),
        (
            "net.py",
            ["utils.py"],
            "from utils import width",
            "from utils import width",
            "(self.head(x), self.side(x)) if self.training else self.head(x)",
        ),
    ],
)
def test_model_files_with_their_own_imports_and_outputs(base, data, tmp_path, out, file, helpers, top, late, result):
    for helper in helpers:
        put_text(tmp_path / "project" / helper, "def width():", "    return 5")
    arch = f"{put_text(tmp_path / 'project' / file, MODEL.format(top=top, late=late, result=result))}:Net"
    run = launch("hand", 2, out, *base, "--arch", arch, "--ema")
    assert run.weights["head.weight"].shape == (3, 5) and run.result["count"] == 21
    assert "0.jpg," in tool("predict", out, data / "val/red/0.jpg", "--arch", arch).output


def test_a_student_and_a_teacher_each_get_their_own_utils(base, tmp_path, out):
    for name, width in ("student", 4), ("teacher", 6):
        put_text(tmp_path / name / "utils.py", "def width():", f"    return {width}")
        put_text(
            tmp_path / name / "net.py", MODEL.format(top="from utils import width", late="pass", result="self.head(x)")
        )
    teacher = train(tmp_path / "first", *base, "--arch", tmp_path / "teacher/net.py:Net").folder / "best.pth"
    flags = ["--teacher_arch", tmp_path / "teacher/net.py:Net", "--teacher_load_parameters_from", teacher]
    assert train(out, *base, "--arch", tmp_path / "student/net.py:Net", *flags).weights["head.weight"].shape == (3, 4)
