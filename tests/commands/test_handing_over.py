"""A model that is ready to use: ensembles, submissions, and timm's hub folder."""

import shutil
import sys

import numpy as np
import pytest
import timm
import torch
from helpers import NET, ROOT, difference, execute, put_text, refusal, rows_of, tool, train
from PIL import Image, ImageOps

import imtrain

CLASSES = ["blue", "green", "red"]


def predicted(tmp_path, *args):
    tool("predict", *args, "--output", tmp_path / "p.csv")
    rows = rows_of(tmp_path / "p.csv")
    return list(rows[0]), [list(row.values()) for row in rows]


def numbers(rows):
    return np.array([row[1:] for row in rows], float)


def test_an_ensemble_with_mirrored_views_is_the_mean_of_its_members(base, data, trained, tmp_path):
    other = train(tmp_path / "other", *base, "--arch", "cifar_resnet20", "--input_image_size", "16x20", "--crop", "pad")
    folder, files = data / "val/red", sorted((data / "val/red").iterdir())
    header, rows = predicted(
        tmp_path, other.folder, folder, "--ensemble", trained.folder, "--arch", NET, "--per_class", "--ids"
    )
    first, second = imtrain.load(other.folder), imtrain.load(trained.folder, NET)
    assert header == ["id", *CLASSES] and [row[0] for row in rows] == [file.stem for file in files]
    assert np.allclose(numbers(rows), (first.predict(files) + second.predict(files)) / 2, atol=2e-6)
    mirrored = first.predict([ImageOps.mirror(Image.open(file)) for file in files])
    _, rows = predicted(tmp_path, other.folder, folder, "--per_class", "--mirror")
    assert np.allclose(numbers(rows), (first.predict(files) + mirrored) / 2, atol=1e-4)
    assert np.allclose(
        numbers(predicted(tmp_path, other.folder, folder, "--embeddings")[1]), first.embed(files), atol=1e-5
    )

    torch.save(other.checkpoint() | {"classes": ["a", "b", "c"]}, tmp_path / "abc.pth")
    for flags, message in (
        ([folder, "--ensemble", tmp_path / "abc.pth"], "different classes"),
        ([data, "--ids"], "have the id"),
    ):
        assert message in refusal(None, other.folder, *flags, module="imtrain.predict")


def test_a_sample_submission_decides_rows_and_columns(base, data, trained, tmp_path):
    folder, model = data / "val/red", imtrain.load(trained.folder, NET)
    wanted = model.predict([folder / "3.jpg", folder / "1.jpg"]).numpy()
    flags = [folder, "--arch", NET, "--like", tmp_path / "sample.csv"]
    put_text(tmp_path / "sample.csv", "Id,Category", "3.jpg,blue", "1.jpg,blue")
    assert predicted(tmp_path, trained.folder, *flags) == (["Id", "Category"], [["3.jpg", "red"], ["1.jpg", "red"]])
    put_text(tmp_path / "sample.csv", "img,red,blue,green", "3,0,0,0", "1,0,0,0")
    assert np.allclose(numbers(predicted(tmp_path, trained.folder, *flags)[1]), wanted[:, [2, 0, 1]], atol=2e-6)

    put_text(tmp_path / "sample.csv", "id,target", "3,0.5", "1,0.5")
    assert "neither one label" in refusal(None, trained.folder, *flags, module="imtrain.predict")
    binary = train(tmp_path / "binary", *base, "--exclude", "blue").folder
    second_class = imtrain.load(binary, NET).predict([folder / "3.jpg", folder / "1.jpg"])[:, 1:]
    assert np.allclose(numbers(predicted(tmp_path, binary, *flags)[1]), second_class, atol=2e-6)
    shutil.copy(folder / "3.jpg", tmp_path / "-x7.jpg")
    put_text(tmp_path / "sample.csv", "id,is_green", "-x7,0.0")
    ((name, probability),) = predicted(tmp_path, binary, tmp_path, *flags[1:])[1]
    assert name == "-x7" and float(probability) == pytest.approx(1 - second_class[0].item(), abs=1e-5)
    put_text(tmp_path / "sample.csv", "id,target", "3,0", "99,0")
    assert "line 3: 99" in refusal(None, binary, *flags, module="imtrain.predict")


def test_folds_of_one_label_write_each_images_prediction(base, data, out):
    run = train(out, *base, "--num_cv_folds", 3)
    rows = rows_of(out / "out_of_fold.csv")
    assert len({row["path"] for row in rows}) == len(rows) == 45
    assert 100 * np.mean([row["label"] == row["predicted"] for row in rows]) == pytest.approx(run.result["top1"])
    assert all(float(row["doubt"]) == pytest.approx(1 - float(row[f"p_{row['label']}"]), abs=1e-5) for row in rows)
    (out / "fold1/train.done").unlink()
    assert "not all folds" in refusal(None, out, data, module="imtrain.predict")


@pytest.mark.parametrize(
    "flags",
    [
        "--arch timm:test_vit --input_image_size 32x48 --crop fit --model_kwargs depth=1 --mean 0.3",
        "--arch timm:test_resnet --crop pad --bn_momentum 1",
        "--arch resnet18 --val_image_size 24 --interpolation bicubic",
    ],
)
def test_timm_opens_the_hub_folder_with_its_classes_and_preprocessing(base, data, tmp_path, out, flags):
    train(out, *base, *flags.split())
    tool("export", out, tmp_path / "hub")
    model, files = timm.create_model(f"local-dir:{tmp_path}/hub", pretrained=True).eval(), sorted(data.glob("val/*/*"))
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    found = model(torch.stack([transform(Image.open(file)) for file in files])).softmax(1)
    assert model.pretrained_cfg["label_names"] == CLASSES
    torch.testing.assert_close(found, imtrain.load(out).predict(files), atol=0.01, rtol=0)


def test_a_hub_folder_is_an_architecture_that_knows_what_it_has_seen(base, data, trained, tmp_path, out):
    first = train(tmp_path / "first", *base, "--arch", "timm:test_vit", "--crop", "fit", "--model_kwargs", "depth=1")
    tool("export", first.folder, tmp_path / "hub")
    hub = ["--arch", f"timm:local-dir:{tmp_path}/hub", "--pretrained"]
    assert (
        train(tmp_path / "scored", "--evaluate_only", "--data_dir", data, *hub).result["top1"] == first.result["top1"]
    )
    assert "--evaluate_train" in refusal(out, "--data_dir", data / "train", *hub)
    flags = ["--data_dir", data, *hub, "--lr", 0, "--auto_resume"]
    train(out, *flags, "--epochs", 1)
    assert difference(train(out, *flags, "--epochs", 2).weights, first.weights) == 0
    assert "not an empty folder" in refusal(None, out, tmp_path / "hub", module="imtrain.export")
    shutil.rmtree(tmp_path / "hub")
    assert imtrain.load(out).classes == CLASSES
    assert "timm cannot rebuild" in refusal(None, trained.folder, tmp_path / "hub", module="imtrain.export")


def test_a_model_of_the_hub_is_found_by_name(data, tmp_path, out):
    source, place = timm.create_model("test_resnet", num_classes=3), tmp_path / "models--someone--net"
    source.pretrained_cfg |= {"crop_mode": "squash", "input_size": (3, 24, 40)}
    timm.models._hub.save_for_hf(source, place / "snapshots" / ("0" * 40), safe_serialization=True)
    (place / "refs").mkdir()
    (place / "refs/main").write_text("0" * 40)
    flags = ["--data_dir", data, "--arch", "timm:hf-hub:someone/net", "--pretrained", "--epochs", 1, "--lr", 0]
    command = [sys.executable, ROOT / "train.py", *flags, "--save_dir", out]
    run = execute(command, out, env={"HF_HUB_CACHE": str(tmp_path)})
    assert torch.equal(run.weights["fc.weight"], source.fc.weight) and run.options["crop_mode"] == "squash"
