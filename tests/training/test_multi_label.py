"""Several labels for an image, from the table to the submission."""

import json
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import NET, difference, launch, load, put_text, refusal, rows_of, tool, train
from PIL import Image
from sklearn import metrics

import imtrain
from imtrain.data.mixup import Mixup, multi_hot
from imtrain.data.readers.holdout import DataHistory, assign_folds
from imtrain.data.readers.split import Contents, Names, Split
from imtrain.losses import MultiLabelLoss
from imtrain.metrics import Outputs
from imtrain.tasks import MULTI_LABEL

TAGS = ["blue", "green", "red"]


def compute_metrics(labels, probabilities):
    return MULTI_LABEL.compute_metrics(Outputs(None, labels, probabilities > 0.5, np.ones(2), probabilities, {}))


def as_columns(texts, mark="|"):
    return np.array([[tag in text.split(mark) for tag in TAGS] for text in texts])


def scikit_learns(labels, probabilities):
    return {
        "map": 100 * metrics.average_precision_score(labels, probabilities),
        "macro_f1": 100 * metrics.f1_score(labels, probabilities > 0.5, average="macro"),
        "micro_f1": 100 * metrics.f1_score(labels, probabilities > 0.5, average="micro"),
        "auc": 100 * metrics.roc_auc_score(labels, probabilities),
    }


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    """An image has a tag for each channel that is bright. The label of p1 is wrong."""
    root, rng, rows = tmp_path_factory.mktemp("tagged"), np.random.default_rng(0), []
    for number in range(110):
        has, folder = [number >> bit & 1 for bit in range(3)], root / ("train" if number < 96 else "test")
        folder.mkdir(exist_ok=True)
        pixels = rng.normal(np.where(has[::-1], 180, 70) + rng.normal(0, 20, 3), 30, (8, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"p{number}.png")
        rows.append(f"p{number},{' '.join(np.compress(has, TAGS)) if number != 1 else 'green red'}")
    put_text(root / "train.csv", "id,tags", *rows[:96])
    put_text(root / "answers.csv", "id,tags", *rows[96:])
    put_text(root / "sample_submission.csv", "image_name,tags", *(f"p{n},blue" for n in range(109, 95, -1)))
    return root


@pytest.fixture(scope="module")
def flags(tagged):
    sizes = ["--input_image_size", "8x16", "--batch_size", 12, "--epochs", 8, "--optimizer", "adam", "--lr", 0.03]
    return [
        "--data_dir",
        tagged,
        "--train_list",
        "train.csv",
        "--multi_label",
        "--arch",
        NET,
        *sizes,
        "--precision",
        "fp32",
    ]


@pytest.fixture(scope="module")
def folds(flags, tmp_path_factory):
    return train(tmp_path_factory.mktemp("folds"), *flags, "--num_cv_folds", 3)


def test_the_metrics_are_scikit_learns():
    rng = np.random.default_rng(0)
    for _ in range(50):
        labels = rng.random((rng.integers(5, 60), rng.integers(2, 8))) < rng.random()
        labels[0], labels[1] = True, False
        probabilities = rng.random(labels.shape).round(rng.integers(1, 4))  # With ties.
        wanted = pytest.approx(scikit_learns(labels, probabilities) | {"loss": 1})
        assert compute_metrics(labels, probabilities) == wanted
        with_absent_class = [np.pad(table, ((0, 0), (0, 1))) for table in (labels, probabilities)]
        assert compute_metrics(*with_absent_class) == wanted


def test_the_loss_and_the_mixed_targets():
    logits, targets = torch.randn(2, 3), multi_hot(torch.tensor([[2, 0], [-1, -1]]), 3)
    assert targets.tolist() == [[1, 0, 1], [0, 0, 0]]
    black_and_white = torch.arange(2.0).view(2, 1, 1, 1)
    images, mixed = Mixup(1, 0, 3)(black_and_white, multi_hot(torch.tensor([[2, 0], [0, -1]]), 3), random.Random(0))
    weight = images[0].item()
    assert 0 < weight < 1 and mixed.flatten().tolist() == pytest.approx([1, 0, 1 - weight, 1, 0, weight])
    shares = torch.tensor([0.1, 0.5, 0.8])
    wanted = F.binary_cross_entropy_with_logits(logits, torch.where(targets == 1, 0.9, 0.1))
    torch.testing.assert_close(MultiLabelLoss(0.1)(logits, targets).mean(), wanted)
    wanted = F.binary_cross_entropy_with_logits(logits, targets, 0.5 / (1 - shares), pos_weight=(1 - shares) / shares)
    torch.testing.assert_close(MultiLabelLoss(0, None, shares.numpy())(logits, targets).mean(), wanted)


def test_every_label_is_shared_evenly_between_the_folds():
    rng = np.random.default_rng(0)
    for _ in range(10):
        has = rng.random((1500, 12)) < np.geomspace(0.004, 0.5, 12)
        labels = -np.sort(-np.where(has, np.arange(12), -1), 1).astype(np.int32)
        split = Split.whole("", Names.of(["x"] * 1500), labels, list("abcdefghijkl"))
        split = Split(**vars(split) | {"contents": Contents(rng.permutation(1500), None)})
        parts = assign_folds(split, 5, 0.1, DataHistory()).fold_ids
        counts = np.array([has[parts == fold].sum(0) for fold in range(5)])
        assert (np.ptp(counts, axis=0) <= 2).all() and np.ptp(np.bincount(parts)) < 30
        held_out = has[assign_folds(split, None, 0.2, DataHistory()).fold_ids == 0].sum(0)
        assert (np.abs(held_out - 0.2 * has.sum(0)) <= 1.5).all()


def test_one_rank_two_ranks_and_a_pack_agree_with_scikit_learn(flags, tagged, tmp_path):
    more = ["--sync_bn", "--epochs", 2, "--val_fraction", 0.3, "--test_list", "answers.csv", "--ema"]
    one, two = train(tmp_path / "one", *flags, *more), launch("hand", 2, tmp_path / "two", *flags, *more)
    assert one.result == pytest.approx(two.result, abs=1e-3) and one.result["test_count"] == 14
    rows = [row for row in rows_of(one.folder / "split.csv") if row["split"] == "val"]
    probabilities = imtrain.load(one.folder / "latest.pth", NET).predict([tagged / row["path"] for row in rows])
    labels = as_columns(row["label"] for row in rows)
    wanted = scikit_learns(labels, probabilities.numpy())
    wanted["loss"] = F.binary_cross_entropy(probabilities, torch.tensor(labels).float()).item()
    assert {name: one.result[name] for name in wanted} == pytest.approx(wanted, abs=1e-4) and not labels.any(1).all()
    assert "top1" not in (one.folder / "log.csv").read_text() + one.output and "Best map" in one.output
    assert "Average precision" in (one.folder / "report.html").read_text()

    tool("pack", tagged, tmp_path / "pack", "--train_list", "train.csv", "--multi_label")
    plain = [flag for flag in flags[5:] + more if flag not in ("--test_list", "answers.csv")]
    assert difference(train(tmp_path / "packed", "--data_dir", tmp_path / "pack", *plain).weights, one.weights) == 0
    scored = train(tmp_path / "scored", "--evaluate_only", "--resume", one.folder / "latest.pth", "--arch", NET)
    assert scored.result["map"] == one.result["map"] and scored.result["test_count"] == 14


def test_mixing_balancing_and_a_teacher(flags, folds, trained, tmp_path, out):
    teacher = ["--teacher_arch", NET, "--epochs", 1, "--teacher_load_parameters_from"]
    run = train(
        out,
        *flags,
        *teacher,
        folds.folder / "fold0/best.pth",
        "--zero_head",
        "--lr",
        0,
        "--mixup",
        "--cutmix",
        "--class_balanced",
    )
    shares = as_columns(row["label"] for row in rows_of(out / "split.csv") if row["split"] == "train").mean(0)
    assert run.weights["head.bias"].sigmoid().tolist() == pytest.approx(shares)
    assert run.column("logit_loss")[0] == pytest.approx(np.log(2), abs=0.03)
    assert "only one of" in refusal(tmp_path / "no", *flags, *teacher, trained.folder / "best.pth")
    assert "Choose from map" in refusal(tmp_path / "no", *flags, "--best_metric", "top1")


def test_out_of_fold_predictions_give_the_folds_metrics_and_show_the_wrong_label(folds):
    rows = rows_of(folds.folder / "out_of_fold.csv")
    assert sorted(row["path"] for row in rows) == sorted(f"train/p{n}.png" for n in range(96))
    for fold, result in enumerate(folds.result["folds"]):
        own = [row for row in rows if row["fold"] == str(fold)]
        probabilities = np.array([[float(row[f"p_{tag}"]) for tag in TAGS] for row in own])
        assert scikit_learns(as_columns(row["label"] for row in own), probabilities)["map"] == pytest.approx(
            result["map"]
        )
        assert np.array_equal(as_columns(row["predicted"] for row in own), probabilities > 0.5)
    assert max(rows, key=lambda row: float(row["doubt"]))["path"] == "train/p1.png" and folds.result["map"] > 90
    assert "train/p1.png" in (folds.folder / "report.html").read_text().split("<figure")[1]


def test_the_folds_write_a_submission(folds, tagged, tmp_path):
    command = ["predict", folds.folder, tagged / "test", "--arch", NET, "--output", tmp_path / "s.csv"]
    images = [tagged / f"test/p{n}.png" for n in range(109, 95, -1)]
    mean = sum(imtrain.load(folds.folder / f"fold{n}", NET).predict(images) for n in range(3)).numpy() / 3
    for threshold in 0.5, 0.02:
        tool(*command, "--like", tagged / "sample_submission.csv", "--threshold", threshold)
        rows = rows_of(tmp_path / "s.csv")
        assert [row["image_name"] for row in rows] == [image.stem for image in images]
        assert np.array_equal(as_columns((row["tags"] for row in rows), " "), mean > threshold)


def test_onnx_takes_bytes_and_gives_each_labels_probability(folds, tagged, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    tool("export", folds.folder / "fold0", tmp_path / "m.onnx", "--arch", NET, "--uint8", "--probabilities")
    session, images = onnxruntime.InferenceSession(tmp_path / "m.onnx"), sorted(tagged.glob("test/*"))
    (found,) = session.run(["probabilities"], {"images": np.stack([Image.open(file) for file in images])})
    assert np.allclose(found, imtrain.load(folds.folder / "fold0", NET).predict(images), atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["multi_label"]) is True


def test_labels_are_not_taken_for_classes_unasked(tagged):
    with pytest.raises(imtrain.UserError, match="--multi_label"):
        load("--data_dir", tagged, "--train_list", "train.csv")


def test_from_scratch_the_optimizer_is_adamw_unless_another_is_given(tagged, tmp_path):
    flags = ["--data_dir", tagged, "--train_list", "train.csv", "--multi_label", "--arch", NET, "--epochs", 1]
    flags += ["--input_image_size", 8]

    def settings(name, *more):
        options = train(tmp_path / name, *flags, *more).options
        return options["optimizer"], options["lr"], options["weight_decay"]

    assert "--optimizer adamw --lr 0.004" in train(tmp_path / "a", *flags).output
    assert settings("a", "--auto_resume", "--epochs", 2, "--lr", 0.002) == ("adamw", 0.002, 0.01)
    assert settings("b", "--lr", 0.002) == ("adamw", 0.002, 0.01)
    assert settings("c", "--optimizer", "adamw") == ("adamw", 0.004, 0.01)
    assert "--optimizer sgd" in refusal(tmp_path / "d", *flags, "--lr", 0.5)
    assert settings("d", "--optimizer", "sgd", "--lr", 0.5) == ("sgd", 0.5, 4e-5)
    o3 = ["--apex", "--apex_opt_level", "O3", "--optimizer", "sgd", "--class_weights"]
    assert train(tmp_path / "e", *flags, *o3).result["map"] > 0
