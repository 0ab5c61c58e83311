"""The parser, config files and the schedule."""

import copy
import random
import re
import shutil
import sys

import pytest
import yaml
from helpers import ROOT, execute, put_text, train

from global_utils import (
    CONFLICTS,
    REQUIREMENTS,
    build_parser,
    parse_cmd_options,
    parse_keywords,
)
from imtrain.config.parser import COUNTERPARTS
from imtrain.config.values import options_yaml
from imtrain.system.errors import UserError


def parse(text):
    return parse_cmd_options(text.split())


def test_the_options_page_is_current():
    assert (ROOT / "docs/options.md").read_text() == execute([sys.executable, ROOT / "docs/make_options.py"]).output


def test_help_does_not_import_torch():
    output = execute([sys.executable, "-X", "importtime", ROOT / "train.py", "--help"]).output
    assert "--teacher_arch" in output and not re.search(r"\|\s+torch$", output, re.MULTILINE)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epoch 3", "Did you mean --epochs?"),
        ("--batch-size=3", "Did you mean --batch_size?"),
        ("--arch net.py:Net --epoch 3", "Did you mean --epochs?"),
        ("--sede 3", "Did you mean --seed?"),
        ("--learning-rate 3", "Did you mean --lr?"),
        ("--regression", "--regression. --help"),
        ("--time 3", "--time. --help"),
        ("--model resnet50", "Did you mean --arch?"),
        ("--warmup-epochs 5", "Did you mean --warmup?"),
        ("--data-path x", "Did you mean --data_dir?"),
        ("-b 32", "Did you mean --batch_size_per_gpu?"),
        ("--channels-last", "by default"),
        ("--freeze 2", "need weights"),
        ("--freeze some", "backbone or a number"),
        ("--crop_scale 1 0.5", "MIN before MAX"),
        ("--epochs 5 --warmup 5", "as long as the run"),
        ("--epochs 0", "at least 1"),
        ("--lr nan", "a number"),
        ("--save_dir=", "empty"),
        ("--mixup_alpha 0.4", "needs --mixup"),
        ("--apex_opt_level O2", "needs --apex"),
        ("--lr_stage_list 3,4", "needs --lr_mode step"),
        ("--lr_mode step", "needs --lr_stage_list"),
        ("--optimizer adam --nesterov", "needs --optimizer sgd"),
        ("--auto_resume", "needs --save_dir"),
        ("--evaluate_only", "needs weights"),
        ("--teacher_arch resnet50", "teacher's weights"),
        ("--no_data_augment --auto_augment", "without --no_data_augment"),
        ("--num_cv_folds 3 --cv_id 3", "below --num_cv_folds"),
        ("--checkpoint_format last.pth", "{epoch}"),
        ("--mean 123 116 103", "from 0 to 1"),
        ("--lr_mode cosine --lr_stage_list 3", "needs --lr_mode step"),
        ("--no_mixup --mixup_alpha 0.4", "needs --mixup"),
        ("--crop pad --input_image_crop 0.9", "needs --crop resized"),
    ],
)
def test_bad_flags_get_one_line(flags, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        parse(flags)
    error = capsys.readouterr().err
    assert stopped.value.code == 2 and message in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("script", "later", "same_as"),
    [
        ("--lr_mode step --lr_stage_list 3,4 --lr_stage_decay 0.5", "--lr_mode cosine", ""),
        ("--target_lr 0.01", "--lr_mode step --lr_stage_list 3", ""),
        ("--nesterov --momentum 0.8", "--optimizer adamw", ""),
        ("--nesterov", "--momentum 0", ""),
        ("--lr 0.5 --target_lr 0.1", "--lr_per_256 0.2 --target_lr_per_256 0.1", ""),
        ("--lr_per_256 0.2", "--lr 0.5", ""),
        ("--batch_size_per_gpu 8", "--batch_size 4", ""),
        ("--apex --apex_opt_level O2 --apex_loss_scale 8", "--precision bf16", ""),
        ("--precision bf16", "--fp16", ""),
        ("--apex --apex_opt_level O2", "--fp16", "--apex --apex_opt_level O2"),
        ("--trivial_augment", "--rand_augment 9", ""),
        ("--auto_augment --random_erase --random_erase_prob 0.1 --mixup", "--no_data_augment", "--mixup"),
        ("--input_image_crop 0.95", "--crop pad", ""),
        ("--teacher_arch x --teacher_pretrained --teacher_feature_weight 1 --ts_clip 2", "--no_teacher_pretrained", ""),
        ("--num_cv_folds 4 --num_job_splits 2 --job_id 1", "--cv_id 3", "--num_cv_folds 4"),
    ],
)
def test_a_later_flag_beats_a_scripts_earlier_one(script, later, same_as):
    opt, wanted = parse(f"{script} {later}"), parse(f"{same_as} {later}")
    assert (vars(opt), opt.given) == (vars(wanted), wanted.given)
    assert {note.split()[0] for note in opt.notes} == {
        f"--{name}" for name in set(parse(script).given) - set(opt.given)
    }


def test_the_last_of_any_run_of_flags_has_its_effect():
    """Each item is valid alone, so no order of them may be refused, and the last must come through whole."""
    pool = ["--lr 0.3", "--lr_per_256 0.2", "--lr_mode step --lr_stage_list 3", "--lr_mode poly --lr_power 2"]
    pool += ["--lr_mode cosine --target_lr 0.01", "--optimizer sgd --nesterov", "--optimizer adamw", "--fp16"]
    pool += ["--optimizer adadelta --adadelta_rho 0.5", "--apex --apex_opt_level O2", "--precision bf16"]
    pool += ["--apex --apex_opt_level O0 --apex_loss_scale 4", "--mixup --mixup_alpha 1", "--no_mixup"]
    pool += ["--batch_size 8", "--batch_size_per_gpu 4", "--data_augment --auto_augment", "--no_data_augment"]
    pool += ["--data_augment --rand_augment 5", "--dataset demo", "--dataset folder --data_dir x --val_list y"]
    rng = random.Random(0)
    for _ in range(150):
        items = rng.choices(pool, k=rng.randint(2, 8))
        opt, last = parse(" ".join(items)), parse(items[-1])
        assert all(getattr(opt, name) == getattr(last, name) for name in last.given), items


def test_the_rules_name_only_flags_that_exist():
    named = {name for need in REQUIREMENTS for name in (*need.flags, *need.depends_on)}
    assert named | {name for clash in CONFLICTS for name in clash[:2]} <= set(vars(parse("")))


def test_the_counterparts_of_other_scripts_flags_exist_and_hide_none_of_ours():
    ours = set(build_parser()._option_string_actions)
    assert set(COUNTERPARTS.values()) <= ours and ours.isdisjoint(COUNTERPARTS)


def test_options_are_read_only():
    opt = parse("--epochs 3")
    for change in (lambda: setattr(opt, "epochs", 4), lambda: setattr(opt, "new", 4), lambda: delattr(opt, "lr")):
        with pytest.raises(AttributeError, match="read-only"):
            change()
    filled = copy.deepcopy(opt).with_defaults({"epochs": 5, "warmup": 1})
    assert (filled.epochs, filled.warmup, filled.given, opt.warmup) == (3, 1, ("epochs",), 0)


def test_keywords_give_the_options_of_the_same_flags(tmp_path):
    (tmp_path / "c.yaml").write_text("mixup: true\nmixup_alpha: 0.4")
    keywords = {"config": tmp_path / "c.yaml", "mixup": False, "hflip": False, "data_dir": tmp_path, "gpu": None}
    keywords |= {"mean": (0.1, 0.2, 0.3), "std": 0.5, "model_kwargs": {"a": "1"}, "wd": 1e-5, "compile": False}
    flags = f"--no_hflip --data_dir {tmp_path} --mean .1 .2 .3 --std .5 --model_kwargs a='1' --wd 1e-5 --compile off"
    assert vars(parse_keywords(keywords)) == vars(parse(flags))


def test_the_command_line_overrides_a_config_file(tmp_path):
    config = {
        "mixup": True,
        "mixup_alpha": 0.4,
        "no_hflip": True,
        "lr": "1e-3",
        "batch_size_per_gpu": 8,
        "cache": False,
    }
    config |= {"lr_mode": "step", "lr_stage_list": [60, 30], "model_kwargs": {"a": "1", "b": False}, "wd": 0.5}
    (file := tmp_path / "c.yaml").write_text(yaml.dump(config))
    opt = parse(f"--config {file}")
    assert (opt.mixup_alpha, opt.lr, opt.cache, opt.lr_stage_list, opt.weight_decay) == (0.4, 1e-3, "off", "30,60", 0.5)
    assert opt.model_kwargs == {"a": "1", "b": False}
    opt = parse(f"--config {file} --no_mixup --hflip --lr_per_256 0.2 --batch_size 4 --lr_mode cosine")
    assert (opt.mixup, opt.no_hflip, opt.lr, opt.batch_size_per_gpu, opt.lr_stage_list) == (False, False, *[None] * 3)


def test_a_config_files_keyword_values_are_read_as_on_the_command_line(tmp_path):
    lines = ["opt_kwargs: {eps: 1e-6, betas: [9e-1, 0.95]}", "image_column: 1e3", "model_kwargs:"]
    lines += ["  depths: 2,2,6,2", "  size: (3, 4)", "  text: '1e-6'", "  pool: none"]
    opt = parse(f"--config {put_text(tmp_path / 'c.yaml', *lines)}")
    assert opt.opt_kwargs == {"eps": 1e-6, "betas": [0.9, 0.95]} and opt.image_column == "1e3"
    assert opt.model_kwargs == {"depths": (2, 2, 6, 2), "size": (3, 4), "text": "1e-6", "pool": "none"}
    with pytest.raises(UserError, match=r"opt_kwargs in .* \[1, 2\]"):  # In braces, YAML ends a value at its comma.
        parse_keywords({"config": put_text(tmp_path / "c.yaml", "opt_kwargs: {betas: (0.9, 0.95)}")})


def test_a_run_with_keyword_options_resumes_from_its_options_yaml_and_from_lists(base, tmp_path, out):
    config = put_text(tmp_path / "c.yaml", "opt_kwargs: {eps: 1e-6}")
    flags = [*base, "--config", config, "--optimizer", "adamw", "--arch", "timm:test_resnet"]
    assert train(out, *flags, "--model_kwargs", "layers=1,1,2,1").checkpoint()["options"]["opt_kwargs"] == {"eps": 1e-6}
    again = ["--config", shutil.copy(out / "options.yaml", tmp_path), "--auto_resume"]
    assert "already finished" in train(out, *again).output
    assert train(out, *again, "--epochs", 2).checkpoint()["architecture"]["model_kwargs"] == {"layers": (1, 1, 2, 1)}
    assert train(out, *again, "--epochs", 3, "--model_kwargs", "layers=[1,1,2,1]").column("epoch") == [0, 1, 2]


def test_random_options_survive_options_yaml(tmp_path):
    rng = random.Random(0)
    pool = ["--epochs 7", "--mixup --mixup_alpha 1e-3", "--mean 0.5", "--lr 3e-5", "--cache on", "--rand_augment 9"]
    pool += ["--model_kwargs a=false b=x c=(1,2) d=1e-3", "--arch m.py:N --own 3", "--no_hflip", "--data_dir é:#"]
    pool += ["--lr_mode step --lr_stage_list 3", "--apex --apex_loss_scale 128", "--input_image_size 224"]
    pool += ["--model_kwargs depths=2,2,6,2 dims=[1,(2,3)] one=(1,) e='1e-6' f='1,2' g={'a':(1,2)} h=none i='(x'"]
    pool += ["--opt_kwargs betas=0.9,0.95 eps=1e-6 big=1e20", "--image_column 1e3", "--label_column 2,3"]
    for _ in range(40):
        opt = parse(" ".join(rng.sample(pool, rng.randrange(len(pool)))))
        (tmp_path / "o.yaml").write_text(options_yaml(vars(opt), opt.given))
        again = parse(f"--config {tmp_path}/o.yaml")
        assert vars(again) == vars(opt) and yaml.safe_load((tmp_path / "o.yaml").read_text())["epochs"] == opt.epochs
        assert set(again.given) == set(opt.given)


@pytest.mark.parametrize(
    ("flags", "later"),
    [("--mixup_alpha 0.4", "--no_mixup"), ("--vflip", "--no_data_augment"), ("--lr 1", "--lr_per_256=1")],
)
def test_the_note_on_a_dropped_flag_names_the_later_flag_as_typed(flags, later):
    [note] = parse(f"{flags} {later}").notes
    assert note.startswith(flags.split()[0]) and f"({later.partition('=')[0]})" in note
