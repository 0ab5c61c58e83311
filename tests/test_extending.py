"""The examples of docs/extending.md, applied to a copy of the code as they stand there."""

import contextlib
import json
import re
import sqlite3
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, Copy, difference, inputs_seen, make_images, torchvision_batch, train

import imtrain

SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/extending.md").read_text(), re.M | re.S))


@pytest.fixture
def follow(tmp_path):
    def apply(title):
        copy = Copy(tmp_path / "code")
        for kind, file, body in re.findall(r"```(diff|python)\n\S+ (\S+)\n(.*?)```", SECTIONS[title], re.S):
            if kind == "python":
                (copy.root / file).write_text(body)
            else:
                lines = body.splitlines(keepends=True)
                copy.edit(file, *("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-"))
        return copy

    return apply


def test_a_loss_term(follow, base, start, data, out):
    model, load = start
    run = follow("A loss term").train(out, *base, *load, "--no_data_augment", "--batch_size", 45)
    images, labels = torchvision_batch(data / "train")
    right = model(images).softmax(1)[range(45), labels]
    focal, plain = -((1 - right) ** 2 * right.log()).mean(), -right.log().mean()
    logged = [run.column(name)[0] for name in ("focal_loss", "label_loss", "train_loss")]
    assert logged == pytest.approx([focal.item(), plain.item(), (plain + focal / 2).item()], abs=1e-3)
    (plain + focal / 2).backward()
    torch.testing.assert_close(
        run.weights["head.bias"], model.head.bias - 0.05 * model.head.bias.grad, atol=1e-4, rtol=0
    )
    places = [out / "train.log", out / "report.html", *(out / "tensorboard").iterdir()]
    assert all(b"focal_loss" in file.read_bytes() for file in places)


def test_a_second_pass(follow, base, start, data, out):
    model, load = start
    run = follow("A second pass").train(out, *base, *load, "--no_data_augment", "--batch_size", 45, "--wd", 0)
    images, labels = torchvision_batch(data / "train")
    perturbed = deepcopy(model)
    plain = torch.autograd.grad(F.cross_entropy(model(images), labels), list(model.parameters()))
    norm = torch.cat([grad.flatten() for grad in plain]).norm()
    for param, grad in zip(perturbed.parameters(), plain, strict=True):
        param.data += 0.05 * grad / norm
    F.cross_entropy(perturbed(images), labels).backward()
    for (name, param), moved, grad in zip(model.named_parameters(), perturbed.parameters(), plain, strict=True):
        step = (param - run.weights[name]) / 0.05
        assert (step - moved.grad).norm() < 0.2 * (grad - moved.grad).norm(), name
    assert run.weights["first.1.num_batches_tracked"] == 1


def test_a_metric(follow, base, tmp_path, out):
    near = {"a": (100, 100, 100), "b": (130, 100, 100), "c": (100, 130, 100)}
    data = make_images(tmp_path / "data/train", 12, classes=near).parent
    make_images(data / "val", 10, seed=1, classes=near)
    copy = follow("A metric")
    flags = [*base, "--data_dir", data, "--epochs", 8, "--lr", 0.3, "--best_metric", "worst_recall"]
    run = copy.train(out, *flags)
    files = sorted(data.glob("val/*/*"))
    predicted = imtrain.load(out / "latest.pth", run.options["arch"]).predict(files).argmax(1).view(3, 10)
    assert run.result["worst_recall"] == min(10 * (predicted[label] == label).sum().item() for label in range(3))
    keys = [
        (recall, -loss) for recall, loss in zip(run.column("val_worst_recall"), run.column("val_loss"), strict=True)
    ]
    assert run.result["best_epoch"] == keys.index(max(keys)) and "Best worst_recall" in run.output


def test_a_data_source(follow, base, data, tmp_path, out):
    (tmp_path / "data").mkdir()
    rows = [(f"{f.parent.name}/{f.name}", f.parent.name, f.read_bytes()) for f in data.glob("train/*/*")]
    with contextlib.closing(sqlite3.connect(tmp_path / "data/images.sqlite")) as database, database:
        database.execute("CREATE TABLE images(name, label, file)")
        database.executemany("INSERT INTO images VALUES (?, ?, ?)", rows)
    run = follow("A data source").train(out, *base, "--data_dir", tmp_path / "data")
    assert difference(run.weights, train(tmp_path / "folders", *base, "--data_dir", data / "train").weights) == 0


def test_an_augmentation(follow, base, tmp_path, out):
    flags = [*base, "--mean", 0, "--std", 1]
    (spy := tmp_path / "spy").mkdir()
    follow("An augmentation").train(out, *flags, env={"TEST_SPY": str(spy)})
    seen = torch.cat([torch.load(file) for file in sorted(spy.glob("train-*"))])
    plain = torch.cat(inputs_seen(tmp_path / "plain", *flags)[1])
    is_grey = (seen == seen[:, :1]).flatten(1).all(1)
    assert 8 <= is_grey.sum() <= 24 and torch.equal(seen[~is_grey], plain[~is_grey])


def test_per_layer_learning_rates(follow, base, tmp_path):
    flags = [*base, "--arch", "cifar_resnet20", "--model_kwargs", "width=4", "--batch_size", 45]
    first, plain = train(tmp_path / "first", *flags, "--lr", 0).weights, train(tmp_path / "plain", *flags).weights
    scaled = follow("Per-layer learning rates").train(tmp_path / "scaled", *flags).weights
    for name, scale in ("fc.weight", 1), ("stem.0.1.bias", 0.1), ("stem.0.0.weight", 0.1):
        torch.testing.assert_close(scaled[name] - first[name], scale * (plain[name] - first[name]))


def test_a_tracker(follow, base, out):
    run = follow("An experiment tracker").train(out, *base, "--print_freq", 2)
    lines = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    assert [(x["series"], x["number"]) for x in lines] == [
        ("update", 2),
        ("update", 4),
        ("epoch", 0),
        ("class_top1", 0),
    ]
    assert lines[2]["val_loss"] == run.result["loss"]


def test_a_flag(follow, base, out):
    copy = follow("A flag")
    assert "--ema_every needs --ema" in copy.train(out, *base, "--ema_every", 2, status=2).output
    assert copy.train(out, *base, "--ema", "--ema_every", 2).checkpoint()["training"]["ema"]["updates"] == 2


def test_a_hugging_face_model(follow, base, data, tmp_path, out):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}
    published = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=4, **sizes))
    published.save_pretrained(tmp_path / "published")
    copy = follow("A Hugging Face model")
    flags = ["--arch", "hugging_face.py:Classifier", "--model_kwargs", f"name={tmp_path}/published", "--epochs", 4]
    run = copy.train(out, *base, *flags, "--freeze", 1, "--grad_checkpointing", "--optimizer", "adamw", "--lr", 0.01)
    assert run.result["top1"] > 90
    images, labels = torchvision_batch(data / "val")
    model = imtrain.load(out / "latest.pth", f"{copy.root}/hugging_face.py:Classifier")
    assert F.cross_entropy(model.module(images), labels).item() == pytest.approx(run.result["loss"], abs=1e-3)
