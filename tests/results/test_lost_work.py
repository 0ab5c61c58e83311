"""Disks that come and go, files with flipped bits, and readers that leave: none of them costs a run its work."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import (
    NET,
    ROOT,
    be_impatient,
    curves,
    difference,
    events,
    fail_to_read_best_once,
    launch,
    make_images,
    refusal,
    start_by_hand,
    tool,
    train,
)

from imtrain.data.decode import UnreadableImageError
from imtrain.data.readers.pack import read_pack
from imtrain.results.checkpoint import read_checkpoint
from imtrain.system.errors import UserError
from utils import Logger, Step


@pytest.fixture
def copy(data, tmp_path):
    return shutil.copytree(data, tmp_path / "data")


@pytest.fixture
def flags(base, copy):
    """Eight updates of two batches in each epoch, all read from the disk."""
    sizes = ["--batch_size", 3, "--batches_per_allreduce", 2, "--epochs", 2]
    return [*base, "--data_dir", copy, *sizes, "--cache", "off", "--ema", "--auto_resume"]


def shell(event, command):
    return events(event.replace("shell", "shell=COMMAND")) | {"COMMAND": command}


def assert_same(run, wanted):
    assert (
        difference(run.weights, wanted.weights) == 0 and run.result == wanted.result and curves(run) == curves(wanted)
    )
    assert difference(*(each.checkpoint()["training"]["ema"]["state_dict"] for each in (run, wanted))) == 0


@pytest.mark.parametrize("event", ["train:3:shell:0", "eval:1:shell:0"])
@pytest.mark.parametrize("place", ["", "/train/red", "/train/red/3.jpg"])
def test_data_that_is_away_for_a_moment_changes_nothing(flags, copy, tmp_path, out, event, place):
    away = f"mkdir {tmp_path}/once || exit 0; "  # The averaged model is evaluated too.
    away += f"mv {copy}{place} {tmp_path}/away; (sleep 0.7; mv {tmp_path}/away {copy}{place}) &"
    run = train(out, *flags, env=shell(event, away))
    assert_same(run, train(tmp_path / "whole", *flags))
    assert "Cannot read" not in run.output


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("event", ["train:3:shell:0", "train:17:shell:0"])
def test_a_run_whose_data_is_gone_saves_and_resumes_exactly(flags, copy, tmp_path, out, ranks, event):
    """An update of the epoch has all its images by then, however far ahead the loader reads."""
    flags += ["--batch_size", 3 * ranks, "--batches_per_allreduce", 2 // ranks]
    event = event if ranks == 1 else event.replace("17", "8")
    env = shell(event, f"mv {copy} {tmp_path}/away")
    for started in start_by_hand([out] * ranks, *flags, env=env, prepare=be_impatient):
        output = started.finish(1).output
        assert "error: " in output and "Traceback" not in output
    assert 6 <= torch.load(out / "latest.pth")["training"]["progress"]["position"] <= 45
    (tmp_path / "away").rename(copy)
    assert_same(launch("hand", ranks, out, *flags), launch("hand", ranks, tmp_path / "whole", *flags))
    assert not (out / "unreadable.txt").exists()


def test_files_that_come_back_no_longer_count(flags, copy, tmp_path, out):
    """Five files are away in the first epoch, and five others in the third. Six at once would stop the run."""
    (tmp_path / "away").mkdir()
    env = events("train:1:shell=GO:0", "train:17:shell=BACK:0", "train:33:shell=OTHERS:0")
    env |= {"GO": f"mv {copy}/train/red/[1-5].jpg {tmp_path}/away", "BACK": f"mv {tmp_path}/away/* {copy}/train/red"}
    env["OTHERS"] = f"rm {copy}/train/blue/[1-5].jpg"
    run = train(out, *flags, "--epochs", 4, env=env, prepare=be_impatient)
    listed = (out / "unreadable.txt").read_text()
    assert (
        "Cannot read" in run.output and "/red/" in run.output and "/red/" not in listed and listed.count("/blue/") == 5
    )


def test_a_fifo_is_unreadable_and_holds_nothing_up(flags, copy, out):
    os.mkfifo(copy / "train/red/pipe.jpg")
    assert "pipe.jpg: not a regular file" in train(out, *flags).output


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_saves_although_a_worker_is_stuck(flags, tmp_path, out, ranks, pause):
    flags += ["--batch_size", 3 * ranks, "--batches_per_allreduce", 2 // ranks]
    started = start_by_hand([out] * ranks, *flags, env=pause.at(3, ranks - 1))
    pause.wait()
    psutil.Process(started[-1].process.pid).children()[0].suspend()
    pause.release()
    time.sleep(1)  # The run then waits for its worker. If the signal comes sooner, the result is the same.
    for each in started:
        each.process.terminate()
    assert "Stopped and saved" in [each.finish(75, timeout=20) for each in started][0].output
    assert_same(launch("hand", ranks, out, *flags), launch("hand", ranks, tmp_path / "whole", *flags))


def test_ctrl_c_saves_although_the_reader_of_the_output_has_gone(flags, out, pause):
    command = [sys.executable, ROOT / "train.py", *flags, "--print_freq", 1, "--save_dir", out]
    env = os.environ | pause.at(3)
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env
    ) as process:
        pause.wait()
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        pause.release()
    assert process.returncode == 75 and torch.load(out / "latest.pth")["training"]["progress"]["position"] == 12


def test_a_class_name_that_is_not_utf_8(base, tmp_path, out):
    name = os.fsdecode(b"caf\xe9")
    data = make_images(tmp_path / name, 6, classes={name: (200, 0, 0), "tea": (0, 200, 0)})
    train(out, *base, "--data_dir", data)
    run = train(out, *base, "--data_dir", data, "--epochs", 2, "--auto_resume")
    assert run.checkpoint()["classes"] == [name, "tea"] and "caf" in (out / "report.html").read_text()
    tool("predict", out / "best.pth", data, "--arch", NET, "--topk", 2, "--output", tmp_path / "p.csv")
    assert b",caf\xe9," in (tmp_path / "p.csv").read_bytes()
    tool("export", out / "best.pth", tmp_path / "m.safetensors")


@pytest.fixture
def finished(base, trained, out):
    shutil.copytree(trained.folder, out)
    return [*base, "--epochs", 5, "--ema", "--auto_resume"]


def flip_a_weight(file):
    content = bytearray(file.read_bytes())
    content[content.index(torch.load(file)["state_dict"]["head.bias"].numpy().tobytes())] ^= 1
    file.write_bytes(content)
    return content


def test_a_best_pth_that_cannot_be_read_is_never_replaced(finished, out):
    best, worse = (out / "best.pth").read_bytes(), events("eval:*:worse_if_trained:0")
    run = train(out, *finished, env=worse, prepare=fail_to_read_best_once)
    assert "failed once" in run.output and (out / "best.pth").read_bytes() == best
    damaged = flip_a_weight(out / "best.pth")
    assert "move it away" in refusal(out, *finished, "--epochs", 6, env=worse)
    assert (out / "best.pth").read_bytes() == damaged


def test_a_damaged_latest_pth_is_named_with_the_file_that_can_be_resumed(finished, out):
    flip_a_weight(out / "latest.pth")
    error = refusal(out, *finished)
    assert f"{out}/latest.pth is truncated" in error and "best.pth" in error
    (out / "latest.pth").unlink()
    assert train(out, *finished).column("epoch") == [0, 1, 2, 3, 4]


def flipped_copies(file, count, last_bytes=None):
    """Each time, the file has one other bit flipped."""
    whole, rng = file.read_bytes(), random.Random(0)
    for _ in range(count):
        changed = bytearray(whole)
        changed[-1 - rng.randrange(last_bytes or len(whole))] ^= 1 << rng.randrange(8)
        file.write_bytes(changed)
        yield
    file.write_bytes(whole)


@pytest.mark.parametrize("last_bytes", [None, 5000])  # The zip's own directory is at the end.
def test_no_flipped_bit_in_a_checkpoint_goes_unnoticed(trained, tmp_path, last_bytes):
    def plain(value):
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        return [*map(plain, value)] if isinstance(value, list) else value.tolist() if torch.is_tensor(value) else value

    file = Path(shutil.copy(trained.folder / "latest.pth", tmp_path))
    wanted, refused = plain(read_checkpoint(file).to_dict()), 0
    for _ in flipped_copies(file, 400, last_bytes):
        try:
            assert plain(read_checkpoint(file).to_dict()) == wanted
        except UserError as error:
            refused += str(file) in str(error)
    assert refused > 150  # The rest hit padding, or fields that nothing reads.


@pytest.mark.parametrize("name", ["train.index", "train-00000.shard", "pack.json"])
def test_no_flipped_bit_in_a_pack_goes_unnoticed(tmp_path, name):
    tool("pack", make_images(tmp_path / "data", 3, size=(200, 150)), tmp_path / "pack")
    for _ in flipped_copies(tmp_path / "pack" / name, 200):
        with pytest.raises((UserError, UnreadableImageError), match="damaged"):
            split = read_pack(tmp_path / "pack")[0]["train"]()
            [split.read(index) for index in range(len(split))]


def test_a_flipped_bit_in_an_index_of_format_1_ends_in_no_traceback(tmp_path):
    pack, refused = shutil.copytree(ROOT / "tests/fixtures/pack_v1", tmp_path / "pack"), 0
    for _ in flipped_copies(pack / "train.index", 300):
        try:
            split = read_pack(pack)[0]["train"]()
            [(split.path(index), split.open(index), split.classes[split.labels[index]]) for index in range(len(split))]
        except (UserError, UnreadableImageError):
            refused += 1
    assert refused > 150


@pytest.mark.parametrize("how", ["--auto_resume", "--resume"])
def test_an_early_stopped_run_is_never_relabelled(base, tmp_path, out, how):
    flags = [*base, "--epochs", 20, "--early_stop", 1, "--lr", 0, "--bn_momentum", 0]
    train(out, *flags)
    before = {file: file.read_bytes() for file in out.glob("[!.]*.*") if file.name != "train.log"}
    again = [*flags, how, out / "latest.pth"] if how == "--resume" else [*flags, how]
    assert "nothing is left to train" in refusal(out, *again, "--mixup")
    assert "nothing is left to train" in refusal(tmp_path / "new", *flags, "--resume", out / "latest.pth", "--lr", 1)
    assert before == {file: file.read_bytes() for file in before}
    assert train(out, *again, "--early_stop", 2).column("epoch") == [0, 1, 2]


def test_an_o2_run_that_is_resumed_in_fp32_takes_its_master_weights(base, out):
    half = train(out, *base, "--apex", "--apex_opt_level", "O2", "--apex_loss_scale", 8).checkpoint()
    full = train(out, *base, "--epochs", 2, "--lr", 0, "--auto_resume").weights
    masters = half["training"]["updater"]["masters"]
    assert all(map(torch.equal, masters, (full[n] for n in ("first.0.weight", "second.0.weight", "head.weight"))))
    assert not torch.equal(masters[0], half["state_dict"]["first.0.weight"].float())


def test_an_epoch_writes_only_its_own_row(tmp_path):
    logger, written = Logger(tmp_path / "log.csv"), []
    for epoch in range(300):
        before = psutil.Process().io_counters().write_chars
        logger.log(Step("epoch", epoch), {"loss": 0.5} | ({"late": 1} if epoch >= 100 else {}))
        written.append(psutil.Process().io_counters().write_chars - before)
    assert max(written[101:]) == len(logger.table.splitlines(keepends=True)[-1]) and logger.rows[99:101] == [
        {"epoch": 99, "loss": 0.5},
        {"epoch": 100, "loss": 0.5, "late": 1},
    ]
    assert (tmp_path / "log.csv").read_bytes().decode() == logger.state_dict()["table"]
