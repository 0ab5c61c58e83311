"""Scores, against torchvision, timm and the run that logged them."""

import re

import numpy as np
import pytest
import timm.utils
import torch
import torch.nn.functional as F
from helpers import (
    NET,
    SHARED,
    events,
    launch,
    make_images,
    needs_shared,
    refusal,
    rows_of,
    torchvision_batch,
    train,
)
from nets import Net
from scipy.stats import binomtest
from sklearn import metrics

import imtrain
from imtrain.metrics import Outputs, ranking_key, wilson_interval
from imtrain.system.devices import CPU, has_native_bf16
from imtrain.tasks import SINGLE_LABEL


@pytest.mark.parametrize("batch", [1, 4, 256])
def test_evaluation_agrees_with_torchvision_and_timm_at_any_batch_size(tmp_path, out, batch):
    data = make_images(tmp_path / "data", 3, classes={f"c{n}": (25 * n, 200 - 20 * n, 99) for n in range(9)})
    torch.manual_seed(1)
    model = Net(9).eval()
    torch.save(model.state_dict(), tmp_path / "start.pth")
    flags = ["--input_image_size", 99, "--val_image_size", 20, "--input_image_crop", 0.8, "--interpolation", "bicubic"]
    flags += [
        "--mean",
        0.5,
        "--std",
        0.1,
        0.2,
        0.3,
        "--batch_size",
        batch,
        "--load_parameters_from",
        tmp_path / "start.pth",
    ]
    result = train(out, "--evaluate_only", "--data_dir", data, "--arch", NET, *flags).result
    images, labels = torchvision_batch(data, 20, 25, 3, 0.5, torch.tensor([0.1, 0.2, 0.3])[:, None, None])
    logits = model(images)
    top1, top5 = (score.item() for score in timm.utils.accuracy(logits, labels, (1, 5)))
    wanted = {"top1": top1, "top5": top5, "loss": F.cross_entropy(logits, labels).item(), "count": 27, "skipped": 0}
    assert 0 < top1 < top5 < 100 and {name: result[name] for name in wanted} == pytest.approx(wanted, abs=1e-4)


@needs_shared
def test_the_reference_evaluation(out):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache("timm/resnet18.a1_in1k", "model.safetensors"), str):
        pytest.skip("timm:resnet18.a1_in1k has not been downloaded")
    flags = ["--dataset", "imagenet", "--data_dir", SHARED / "data/imagenet-sample", "--arch", "timm:resnet18.a1_in1k"]
    result = train(out, "--evaluate_only", "--pretrained", *flags, "--batch_size", 30).result
    assert result["count"] == 300 and abs(result["top1"] - 76.667) < 0.34 and abs(result["loss"] - 0.9008) < 0.01


@pytest.mark.parametrize("flags", ["--precision bf16 --ema", "--precision auto --apex --apex_opt_level O2"])
def test_best_pth_gives_its_metric_again_and_the_run_is_left_alone(data, out, flags):
    model = ["--arch", "cifar_resnet20", "--model_kwargs", "width=4", "--bn_eps", 0.01, "--input_image_size", 12]
    run = train(out, "--data_dir", data, *model, "--batch_size", 9, "--epochs", 3, "--mean", 0.3, *flags.split())
    before = {file: file.read_bytes() for file in out.glob("*.*")}
    also_if_emulated = ["--precision", "bf16"] if "bf16" in flags and not has_native_bf16(CPU) else []
    train(out, "--evaluate_only", "--load_parameters_from", out / "best.pth", *also_if_emulated)
    assert before == {file: file.read_bytes() for file in out.glob("*.*")}
    epoch, whose = run.result["best_epoch"], "ema" if "live_state_dict" in run.checkpoint("best.pth") else "val"
    logged = run.result["best_top1"], run.column(f"{whose}_loss")[epoch]
    run.folder /= "evaluation"
    assert (run.result["top1"], run.result["loss"]) == pytest.approx(logged, abs=1e-6)


def scikit_learns(labels, probabilities):
    predicted, present = probabilities.argmax(1), [1] if probabilities.shape[1] == 2 else np.unique(labels)
    return {
        "balanced_top1": 100 * metrics.balanced_accuracy_score(labels, predicted),
        "macro_f1": 100 * metrics.f1_score(labels, predicted, average="macro"),
        "auc": 100 * np.mean([metrics.roc_auc_score(labels == c, probabilities[:, c]) for c in present]),
    }


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_random_outputs_with_ties_and_absent_classes_give_scikit_learns_metrics():
    rng = np.random.default_rng(0)
    for _ in range(60):
        classes, count = rng.integers(2, 7), rng.integers(4, 40)
        labels, probabilities = (
            np.r_[0, 1, rng.integers(classes, size=count - 2)],
            rng.dirichlet([1] * classes, count).round(1),
        )
        extras = {"top1": np.zeros(count), "top5": np.zeros(count)}
        outputs = Outputs(labels, labels, probabilities.argmax(1), np.zeros(count), probabilities, extras)
        scores = SINGLE_LABEL.compute_metrics(outputs)
        wanted = scikit_learns(labels, probabilities)
        assert {name: scores[name] for name in wanted} == pytest.approx(wanted)


def test_the_interval_is_wilsons():
    for hits, count in (0, 5), (17, 21), (713, 713):
        wanted = binomtest(hits, count).proportion_ci(method="wilson")
        assert wilson_interval(100 * hits / count, count) == pytest.approx([100 * bound for bound in wanted])


def test_a_tie_goes_to_the_lower_loss_and_nan_never_wins(trained):
    assert trained.column("val_top1").count(100) > 1 and trained.result["best_epoch"] == 3
    assert ranking_key({"auc": float("nan"), "loss": 0}, "auc") < ranking_key({"auc": 0, "loss": 9}, "auc")


@pytest.mark.parametrize("fault", ["infinite", "nan"])
@pytest.mark.parametrize("more", [[], ["--multi_label"], ["--num_cv_folds", 3, "--cv_id", 0]])
def test_outputs_that_are_not_finite_are_never_right_or_best(base, out, fault, more):
    flags = [*base, "--batch_size", 45, "--epochs", 3, *more]
    run = train(out, *flags, env=events(f"eval:1:{fault}:0", f"eval:3:{fault}:0"))
    assert run.result["best_epoch"] == 1 and run.checkpoint("best.pth")["epoch"] == 2 and run.result["loss"] is None
    metrics_at_the_end = [
        run.result.get(name) for name in ("top1", "top5", "balanced_top1", "macro_f1", "micro_f1", "map", "auc")
    ]
    assert set(metrics_at_the_end) == {0, None} and "not finite" in run.output
    if "--cv_id" in more:
        assert {row["predicted"] for row in rows_of(out / "out_of_fold.csv")} == {""}


def test_a_run_without_one_finite_epoch_fails_and_its_model_predicts_nothing(base, data, tmp_path, out):
    always = events("eval:*:infinite:0")
    assert "learning rate" in refusal(out, *base, "--epochs", 2, env=always)
    assert not any((out / name).exists() for name in ("best.pth", "train.done", "result.json"))
    flags = [out / "latest.pth", data / "val", "--arch", NET, "--output", tmp_path / "p.csv"]
    assert "not finite" in refusal(None, *flags, module="imtrain.predict", env=always)
    assert not (tmp_path / "p.csv").exists()


def test_only_the_images_with_outputs_that_are_not_finite_count_as_wrong(trained, out):
    flags = ["--evaluate_only", "--load_parameters_from", trained.folder / "best.pth", "--arch", NET, "--batch_size", 7]
    run = train(out, *flags, env=events("eval:1:infinite:0"))  # The first class has seven images.
    assert [run.result[name] for name in ("top1", "top5", "balanced_top1")] == pytest.approx([200 / 3] * 3)
    assert "not finite for 7 of the 21" in (out / "report.html").read_text()


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Two rare classes that look like the common one, and a test split in which all are equally common."""
    root = tmp_path_factory.mktemp("uneven")
    for seed, (split, common, rare) in enumerate([("train", 60, 4), ("val", 30, 3), ("test", 8, 8)]):
        make_images(root / split, common, seed, {"a": (100, 100, 100), "b": (200, 60, 60)})
        make_images(root / split, rare, seed + 9, {"c": (100, 100, 135), "d": (100, 135, 100)})
    return root


def scores_of(checkpoint, folder):
    files, model = sorted(folder.glob("*/*")), imtrain.load(checkpoint, NET)
    labels, probabilities = np.array([model.classes.index(f.parent.name) for f in files]), model.predict(files).numpy()
    assert metrics.roc_auc_score(labels, probabilities, multi_class="ovr") == pytest.approx(
        scikit_learns(labels, probabilities)["auc"] / 100
    )
    return scikit_learns(labels, probabilities) | {"top1": 100 * (probabilities.argmax(1) == labels).mean()}


def test_three_ranks_give_scikit_learns_metrics_and_the_ending_says_what_top1_hides(base, uneven, out):
    run = launch("hand", 3, out, *base, "--data_dir", uneven, "--epochs", 2)
    for prefix, file, split in ("", "latest.pth", "val"), ("best_", "best.pth", "val"), ("test_", "best.pth", "test"):
        wanted = scores_of(out / file, uneven / split)
        assert {name: run.result[prefix + name] for name in wanted} == pytest.approx(wanted)
    assert run.result["top1"] > 85 and run.result["test_top1"] <= 50 and run.output.count("on the test split") == 1
    for text in run.output, (out / "report.html").read_text():
        assert "never predicted: c, d" in text and "--class_weights" in text


def test_balanced_data_gets_no_advice_about_rare_classes(base, tmp_path, out):
    colours = {"a": (200, 60, 60), "b": (60, 60, 200), "c": (60, 200, 60)}
    make_images(tmp_path / "data/train", 15, 0, colours)
    make_images(tmp_path / "data/val", 7, 1, colours | {"c": colours["a"]})
    output = train(out, *base, "--data_dir", tmp_path / "data", "--epochs", 4).output
    assert "never predicted: c" in output and "rare" not in output and "--class_weights" not in output


@pytest.mark.parametrize("metric", ["balanced_top1", "macro_f1", "auc", "loss"])
def test_the_best_metric_chooses_best_pth_and_class_weights_find_the_rare_classes(base, uneven, out, metric):
    run = train(out, *base, "--data_dir", uneven, "--epochs", 8, "--class_weights", "--best_metric", metric)
    sign = -1 if metric == "loss" else 1
    merits = [(sign * x, -loss) for x, loss in zip(run.column(f"val_{metric}"), run.column("val_loss"), strict=True)]
    assert run.result["best_epoch"] == merits.index(max(merits)) == run.checkpoint("best.pth")["epoch"] - 1
    assert run.result["balanced_top1"] > 55  # Without the weights it is 50.


@pytest.mark.parametrize("stops", [False, True])
def test_the_report_describes_best_pth(base, out, stops):
    flags = [*base, "--epochs", 3, "--auto_resume", "--wd", 0.00123]
    worse = [f"eval:{batch}:worse:0" for batch in (5, 6)]  # The third epoch.
    if stops:
        train(out, *flags, status=75, env=events("train:9:SIGTERM:0"))
        worse = ["eval:*:worse_if_trained:0"]  # And not the model that is built from best.pth.
    run = train(out, *flags, env=events(*worse))
    page, result = (out / "report.html").read_text(), run.result
    low, high = wilson_interval(result["best_top1"], 21)
    assert result["top1"] < 50 < result["best_top1"] and f"from epoch {result['best_epoch'] + 1} of 3" in page
    assert f"<b>{result['best_top1']:.2f}</b>top1<br><small>95%: {low:.2f} to {high:.2f}" in page
    assert "0.00123" in page and "top5" not in page and ">best.pth</text>" in page
    assert page.count('class="mistake"') == round(21 * (1 - result["best_top1"] / 100))
    assert not re.search(r">[\d.]*\d{3}[1-46-9]</text>", page)  # Ticks are round numbers.
    assert "3 epochs," in run.output and "epoch 3/3 done" in run.output and run.column("epoch") == [0, 1, 2]


def test_validation_every_few_epochs_changes_no_weight(base, tmp_path):
    flags = [*base, "--epochs", 5]
    run, every = train(tmp_path / "some", *flags, "--val_freq", 3), train(tmp_path / "every", *flags)
    assert run.column("val_loss") == every.column("val_loss")[1::3] and run.result["loss"] == every.result["loss"]
    assert run.column("train_loss") == every.column("train_loss")
