"""Loss terms that a user adds to train.py, in real runs of an edited copy."""

import ast

import pytest
import torch
from helpers import Copy, difference, events

from imtrain import UserError
from utils import sum_loss_terms


def test_a_scalar_term_with_its_own_parameter_is_logged_trained_saved_and_resumed(base, tmp_path):
    copy = Copy(tmp_path / "code")
    copy.edit(
        "train.py", "self.model = model\n", "self.model = model\n        self.own = nn.Parameter(torch.ones(1))\n"
    )
    added = '"pull": (ddp_model.module.own.sum() - 3) ** 2, "seven": logits.new_tensor(7.0)'
    copy.edit("train.py", 'losses = {"label_loss"', f'losses = {{{added}, "label_loss"')
    copy.edit("train.py", "loss_weights = {", 'loss_weights = {"pull": 0.5, "seven": 0, ')
    flags = [*base, "--epochs", 2, "--momentum", 0, "--lr_mode", "step", "--lr_stage_list", 9, "--auto_resume"]
    whole = copy.train(tmp_path / "whole", *flags)
    # Each update moves it towards 3 by the learning rate times the distance. An epoch's last has 9 images of 12.
    assert whole.checkpoint()["training"]["objective"]["own"].item() == pytest.approx(
        3 - 2 * (0.95**3 * (1 - 0.05 * 9 / 12)) ** 2
    )
    assert whole.column("seven") == [7, 7] and "pull" in (whole.folder / "report.html").read_text()
    assert whole.column("train_loss")[0] == pytest.approx(whole.column("label_loss")[0] + 0.5 * whole.column("pull")[0])

    copy.train(tmp_path / "parts", *flags, status=75, env=events("train:3:SIGTERM:0"))
    parts = copy.train(tmp_path / "parts", *flags)
    assert difference(*(run.checkpoint()["training"]["objective"] for run in (parts, whole))) == 0
    assert parts.column("pull") == whole.column("pull")


@pytest.mark.parametrize(("name", "shape", "message"), [("mine", (4, 1), "shape"), ("val_loss", (4,), "another name")])
def test_a_term_that_would_be_misread_is_refused(name, shape, message):
    with pytest.raises(UserError, match=message):
        sum_loss_terms({"label_loss": torch.ones(4), name: torch.ones(shape)}, {}, 4)


def test_a_batch_carries_the_index_and_the_weight_of_each_image(base, tmp_path, out):
    copy = Copy(tmp_path / "code")
    rows = "zip(batch.indices.tolist(), batch.targets.tolist(), batch.weights.tolist())"
    copy.edit(
        "train.py",
        "    for batch in train_loader:\n",
        f"    for batch in train_loader:\n        print('rows', list({rows}))\n",
    )
    lines = copy.train(out, *base).output.splitlines()
    batches = [ast.literal_eval(line.removeprefix("rows")) for line in lines if line.startswith("rows")]
    assert [sum(weight for _, _, weight in rows) for rows in batches] == pytest.approx([1] * 4)
    counted = sorted((index, target) for rows in batches for index, target, weight in rows if weight)
    assert counted == [(index, index // 15) for index in range(45)]
