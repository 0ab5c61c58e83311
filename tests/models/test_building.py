"""Weight initialisation, pretrained weights and model files."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import torchvision
from helpers import MODELS, refusal, train
from nets import Net


@pytest.mark.parametrize(("method", "std"), [("xavier", (2 / 1728) ** 0.5), ("MSRAPrelu", (2 / 1.0625 / 576) ** 0.5)])
def test_weight_init(base, out, method, std):
    weights = train(out, *base, "--weight_init", method, "--lr", 0, "--model_kwargs", "width=64").weights
    assert weights["second.0.weight"].std().item() == pytest.approx(std, rel=0.02) and not weights["head.bias"].any()


@pytest.mark.parametrize("wrapping", ["bare", "state_dict", "model", "safetensors"])
def test_loaded_weights_are_kept_and_a_head_of_another_size_is_reset(base, tmp_path, out, wrapping):
    source = Net(7).state_dict()
    named, file = {f"module._orig_mod.{name}": value for name, value in source.items()}, tmp_path / f"w.{wrapping}"
    if wrapping == "safetensors":
        safetensors.torch.save_file(named, file)
    else:
        torch.save(named if wrapping == "bare" else {wrapping: named, "epoch": 3}, file)
    flags = [*base, "--load_parameters_from", file, "--lr", 0, "--weight_init", "custom"]
    assert "head.weight is (7, 16)" in refusal(out, *flags, "--strict_load")
    run = train(out, *flags)
    assert torch.equal(run.weights["first.0.weight"], source["first.0.weight"]) and "reset" in run.output
    assert torch.equal(run.weights["head.weight"], torch.full((3, 16), 0.25))


def test_pretrained_weights_bring_their_preprocessing_and_get_a_new_head(data, tmp_path, out):
    source = torchvision.models.squeezenet1_1().state_dict()
    (hub := tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(source, hub / os.path.basename(torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url))
    flags = ["--data_dir", data, "--arch", "squeezenet1_1", "--pretrained", "--input_image_size", 40]
    run = train(out, *flags, "--epochs", 1, "--lr", 0, "--weight_init", "xavier", env={"TORCH_HOME": str(tmp_path)})
    assert torch.equal(run.weights["features.0.weight"], source["features.0.weight"])
    assert len(run.weights["classifier.1.bias"]) == 3 and run.options["crop"] == "pad"
    assert int(224 / run.options["input_image_crop"]) == 256


def test_model_files(base, tmp_path):
    run = train(tmp_path / "argv", *base, "--arch", f"{MODELS}:with_argv", "--channels", 4, "--num_classes", 5)
    assert run.weights["head.weight"].shape == (5, 10)
    shutil.copy(MODELS, tmp_path / "utils.py")  # The user's module has the same name as imtrain's script.
    (tmp_path / "mine.py").write_text("from utils import Net")
    assert train(tmp_path / "beside", *base, "--arch", f"{tmp_path}/mine.py:Net").result["count"] == 21


def test_a_model_file_gets_the_resolved_options_and_cannot_change_them(data, tmp_path, out):
    code = "import json, nets\ndef build(num_classes, opt):\n    print('opt', json.dumps(vars(opt)))\n"
    (tmp_path / "mine.py").write_text(code + "    opt.epochs, opt.mean[0] = 9, 9\n    return nets.Net(num_classes)")
    flags = ["--data_dir", data, "--input_image_size", 8, "--batch_size", 64, "--epochs", 1]
    run = train(out, *flags, "--arch", tmp_path / "mine.py:build")
    seen = json.loads(next(line[4:] for line in run.output.splitlines() if line.startswith("opt ")))
    assert (seen["num_classes"], seen["lr"], seen["crop"], seen["micro_batch"]) == (3, 0.025, "pad", 45)
    assert seen == run.checkpoint()["options"] and run.column("epoch") == [0]


def test_the_log_says_when_the_model_is_altered(base, trained, tmp_path):
    assert "channels_last, so" not in trained.output and "1x1 maps" not in trained.output
    flat = train(tmp_path / "view", *base, "--arch", f"{MODELS}:Flat")
    assert flat.output.count("channels_last, so") == 1 and flat.result["count"] == 21
    assert "the same result: second.0\n" in train(tmp_path / "small", *base, "--input_image_size", 4).output
