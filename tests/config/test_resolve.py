"""What a run works out from its options, and what it refuses."""

import pytest
from helpers import (
    MODELS,
    NET,
    difference,
    events,
    refusal,
    train,
)


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("--lr_per_256 2.56 --target_lr_per_256 0.256 --lr_mode linear", [0.45, 0.315, 0.18]),
        ("--lr 0.4 --target_lr 0.1 --warmup 2", [0, 0.2, 0.4]),
        ("--lr 0.9 --lr_mode poly --lr_power 2", [0.9, 0.4, 0.1]),
        ("--lr 1 --lr_mode partial_cosine --lr_cycles 1", [1, 0.5, 0]),
        ("--lr 1 --lr_mode step --lr_stage_list 1 --lr_stage_decay 0.5", [1, 0.5, 0.5]),
        ("--lr 1 --lr_mode linear --epoch_offset 1", [0.75, 0.5, 0.25]),
        ("--lr 0.9 --lr_mode linear --start_epoch 1", [0.6, 0.3]),
        ("--optimizer adamw --lr_mode stagedecay --lr_stage_list 1", [1e-3, 1e-3, 1e-4]),
    ],
)
def test_the_learning_rates_of_a_run(data, out, flags, rates):
    fixed = ["--data_dir", data, "--arch", NET, "--input_image_size", 8, "--epochs", 3]
    run = train(out, *fixed, "--batch_size_per_gpu", 15, "--batches_per_allreduce", 3, *flags.split())
    assert run.column("lr") == pytest.approx(rates)


def test_options_yaml_repeats_a_run_but_not_its_derived_values(data, tmp_path):
    first = train(tmp_path / "a", "--data_dir", data, "--arch", NET, "--input_image_size", 8, "--epochs", 1, "--mixup")
    assert difference(train(tmp_path / "b", "--config", tmp_path / "a/options.yaml").weights, first.weights) == 0
    other = train(tmp_path / "c", "--config", tmp_path / "a/options.yaml", "--batch_size", 64, "--no_mixup").options
    assert (first.options["lr"], other["lr"], other["mixup"]) == (0.1, 0.025, False)


def test_auto_batch_size_splits_a_given_batch_or_chooses_one(base, data, tmp_path):
    flags = [*base, "--model_kwargs", "batch_norm=False", "--batch_size", 22]
    split = train(tmp_path / "split", *flags, "--arch", f"{MODELS}:Hungry", "--auto_batch_size")
    assert (
        split.options["micro_batch"] < 11
        and difference(split.weights, train(tmp_path / "whole", *flags).weights) < 1e-5
    )
    flags = ["--dataset", "demo", "--arch", NET, "--auto_batch_size", "--auto_resume", "--epochs", 1]
    assert train(tmp_path / "open", *flags).options["batch_size"] == 512


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data_dir {tmp}/none", "no folder"),
        ("--data_dir {tmp}/empty", "no images"),
        ("--arch resnet81", "Did you mean resnet18?"),
        ("--arch timm:resnet81", "Did you mean"),
        ("--arch {tmp}/none.py:Net", "no model file"),
        ("--own_flag 3", "no `argv`"),
        ("--model_kwargs depth=3", "--model_kwargs"),
        ("--num_classes 2", "'red' would have no output"),
        ("--pretrained", "no published weights"),
        ("--load_parameters_from {tmp}/start.pth --model_kwargs width=4", "first.0.weight is (8, 3, 3, 3)"),
        ("--load_parameters_from {tmp}/start.pth --model_kwargs unused=True", "lacks 2"),
        ("--load_parameters_from {tmp}/start.pth --model_kwargs batch_norm=False", "that the model lacks"),
        ("--optimizer fusedlamb", "NVIDIA/apex"),
        ("--opt_kwargs betas=0.5,0.5", "Check --opt_kwargs"),
        ("--optimizer lars --opt_kwargs betas=0.5,0.5", "has no betas"),
        ("--opt_kwargs lr=1", "Use --lr"),
        ("--freeze 5", "more than the model's 1 stages"),
        ("--grad_checkpointing", "does not support"),
        ("--optimizer adamv", "Did you mean"),
        ("--rand_augment strong", "rand-m9"),
        ("--target_lr 5", "above the peak"),
        ("--gpu 0", "torch sees 0"),
        ("--dist_mode single", "--dist_mode cpu"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(base, start, tmp_path, out, flags, message):
    (tmp_path / "empty").mkdir()
    assert message in refusal(out, *base, *flags.format(tmp=tmp_path).split(), env=events("train:1:raise:0"))
    assert not out.exists()


def test_a_later_flag_overrules_a_script_and_the_log_says_so(base, out):
    script = [*base, "--momentum", 0.5, "--nesterov", "--lr_mode", "step", "--lr_stage_list", 1]
    run = train(out, *script, "--optimizer", "adan", "--lr_mode", "linear", "--lr_per_256", 0.256)
    assert run.column("lr") == pytest.approx([0.012 * 9 / 45])
    assert all(f"--{name} is dropped" in run.output for name in ("lr", "nesterov", "lr_stage_list"))
