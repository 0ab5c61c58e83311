"""What a run is used for: the report, predictions and exports."""

import csv
import html.parser
import json

import numpy as np
import pytest
import safetensors
import torch
from helpers import NET, difference, events, launch, make_images, refusal, tool, train
from nets import Net

HOSTILE = {"<b>&x": (200, 60, 60), "=1+1": (150, 60, 90), "plain": (120, 90, 90)}


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.rows, self.in_cell = [], [], False
        self.feed(file.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        self.rows += [[]] * (tag == "tr")
        self.in_cell = tag in ("td", "th")

    def handle_data(self, data):
        if self.in_cell and data.strip():
            self.rows[-1].append(data)


@pytest.fixture(scope="module")
def hard(tmp_path_factory):
    """A run that makes mistakes, on classes whose names are markup and formulas."""
    root = tmp_path_factory.mktemp("hard")
    make_images(root / "data/train", 12, classes=HOSTILE)
    make_images(root / "data/val", 11, seed=1, classes=HOSTILE)
    flags = ["--arch", "cifar_resnet20", "--model_kwargs", "width=4", "--input_image_size", 16, "--precision", "fp32"]
    return launch("hand", 2, root / "run", "--data_dir", root / "data", *flags, "--epochs", 4, "--batch_size", 8)


def test_predictions_give_the_reported_metrics_and_names_stay_text(hard, tmp_path):
    tool(
        "predict",
        hard.folder / "latest.pth",
        hard.folder.parent / "data/val",
        "--topk",
        9,
        "--output",
        tmp_path / "p.csv",
    )
    header, *rows = csv.reader((tmp_path / "p.csv").read_text().splitlines())
    assert header == ["path", "label", "probability", "label_2", "probability_2", "label_3", "probability_3"]
    assert all("'=1+1" in row and sum(map(float, row[2::2])) == pytest.approx(1, abs=1e-4) for row in rows)
    pairs = [(row[0].split("/")[-2], row[1].lstrip("'")) for row in rows]
    mistakes = sum(label != guess for label, guess in pairs)
    assert 0 < mistakes and 100 * (1 - mistakes / 33) == pytest.approx(hard.result["top1"])

    page = Page(hard.folder / "report.html")
    for name in HOSTILE:
        hits, guesses = pairs.count((name, name)), sum(guess == name for _, guess in pairs)
        precision = f"{100 * hits / guesses:.1f}" if guesses else "-"
        assert [name, "11", precision, f"{100 * hits / 11:.1f}", f"{200 * hits / (11 + guesses):.1f}"] in page.rows
        assert [name, *(str(pairs.count((name, guess))) for guess in HOSTILE)] in page.rows
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes or "href" in attributes]
    assert len(sources) == min(24, mistakes) and all(source.startswith("data:image/jpeg") for source in sources)
    assert "<b>&x" not in (hard.folder / "report.html").read_text()
    assert b"class_top1/plain" in next((hard.folder / "tensorboard").iterdir()).read_bytes()


def test_many_classes_get_confused_pairs_and_a_failed_report_costs_nothing(base, tmp_path, out):
    data = make_images(tmp_path / "data", 2, classes={f"c{n}": (9 * n, 0, 0) for n in range(25)})
    assert "Most confused pairs" in (train(out, *base, "--data_dir", data).folder / "report.html").read_text()
    block = events("train:1:shell=BLOCK:0") | {"BLOCK": f"mkdir {tmp_path}/blocked/report.html"}
    run = train(tmp_path / "blocked", *base, env=block)
    assert "report could not" in run.output and run.weights and (run.folder / "train.done").exists()


def test_a_checkpoint_never_runs_a_python_file_by_itself(trained, data, tmp_path, out):
    best = trained.folder / "best.pth"
    assert "pass --arch" in refusal(None, best, data, module="imtrain.predict")
    assert "pass --arch" in refusal(None, best, tmp_path / "m.onnx", module="imtrain.export")
    assert "pass --arch" in refusal(out, "--evaluate_only", "--load_parameters_from", best)
    assert "pass --teacher_arch" in refusal(out, "--data_dir", data, "--teacher_load_parameters_from", best)
    (tmp_path / "broken.jpg").touch()
    output = tool("predict", best, data / "val/red/0.jpg", tmp_path / "broken.jpg", "--arch", NET, status=1).output
    assert "0.jpg,red," in output and "broken.jpg: the file is empty" in output


def test_safetensors_export(trained, tmp_path):
    tool("export", trained.folder / "best.pth", tmp_path / "m.safetensors")
    saved = trained.checkpoint("best.pth")
    with safetensors.safe_open(tmp_path / "m.safetensors", "pt") as file:
        assert difference({name: file.get_tensor(name) for name in file.keys()}, saved["state_dict"]) == 0
        assert all(json.loads(file.metadata()[key]) == saved[key] for key in ("classes", "preprocessing"))


def test_onnx_export_runs_at_any_batch_size(trained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    tool("export", trained.folder / "latest.pth", tmp_path / "m.onnx", "--arch", NET)
    session, model = onnxruntime.InferenceSession(tmp_path / "m.onnx"), Net(3).eval()
    model.load_state_dict(trained.weights)
    for count in 1, 5:
        images = torch.randn(count, 3, 16, 16)
        assert np.allclose(session.run(None, {"images": images.numpy()})[0], model(images).detach(), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["blue", "green", "red"]
