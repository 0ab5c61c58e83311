import random

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from helpers import MODELS, NET, difference, inputs_seen, launch, put_text, refusal, tool, train
from nets import Memoriser, Net
from PIL import Image

from global_utils import largest_loaded_size, loaded_size, parse_cmd_options, training_size
from imtrain.models.inspect import FeatureTap
from imtrain.results.checkpoint import read_weights
from imtrain.system.sizes import Size
from imtrain.tasks import SINGLE_LABEL
from imtrain.training.distillation import ProjectedFeatures, Teacher, distillation_losses, resize

PROJECTION = "distillation.projections.0.0.weight"


@pytest.fixture
def teacher(trained):
    flags = ["--teacher_arch", NET, "--teacher_load_parameters_from", trained.folder / "best.pth"]
    return [*flags, "--teacher_feature_weight", 2, "--target_downsample_ratio", 2]


@pytest.mark.parametrize("plain", [False, True])
def test_the_loss_terms_agree_with_their_formulas(trained, teacher, plain):
    flags = [*teacher, "--num_classes", 3, "--input_image_size", 16, "--teacher_input_image_size", 24, "--mean", 0.1]
    flags += ["--std", 0.5, "--teacher_temperature", 3, "--ts_clip", 0.2] + [
        "--ts_proj_no_bn",
        "--ts_proj_no_relu",
    ] * plain
    student, own, pixels = Net(3), Net(3).eval(), torch.rand(5, 3, 24, 24)
    own.load_state_dict((saved := trained.checkpoint("best.pth"))["state_dict"])
    opt = parse_cmd_options(list(map(str, flags)))
    file, size, images = read_weights(trained.folder / "best.pth"), Size(16, 16), (pixels - 0.1) / 0.5
    frozen = Teacher(opt, file, file.checkpoint, [size], torch.device("cpu"))
    learner = ProjectedFeatures(student, frozen, opt).train()
    student.train()
    terms = distillation_losses(*learner(resize(images, size)), frozen(images, size), SINGLE_LABEL, opt)

    theirs = torchvision.transforms.Normalize(*map(saved["preprocessing"].get, ("mean", "std")))(pixels)
    ours = F.interpolate((pixels - 0.1) / 0.5, 16, mode="bilinear", antialias=True)
    wanted = -9 * ((own(theirs) / 3).softmax(1) * (student(ours) / 3).log_softmax(1)).sum(1)
    torch.testing.assert_close(terms["logit_loss"], wanted)
    wanted = 0
    for stage, projection in zip(("first", "second"), learner.projections, strict=True):
        ours, theirs = getattr(student, stage)(ours), getattr(own, stage)(theirs)
        projected = F.conv2d(ours, projection[0].weight, projection[0].bias)
        projected = projected if plain else F.batch_norm(projected, None, None, training=True).relu()
        target = F.interpolate(theirs, ours.shape[2:], mode="bilinear", antialias=True).clamp(-0.2, 0.2)
        wanted += F.smooth_l1_loss(projected, target)
    torch.testing.assert_close(terms["feature_loss"].mean(), wanted)
    assert not frozen.model.training and all(name.startswith("projections.") for name in learner.state_dict())


@pytest.mark.parametrize(
    ("name", "size", "shapes"),
    [
        ("resnet18", 64, [(256, 4), (512, 2)]),
        ("resnet18", 32, [(256, 2), (512, 1)]),
        ("mobilenet_v3_small", 96, [(48, 6), (576, 3)]),
        ("convnext_tiny", 64, [(384, 4), (768, 2)]),
        ("timm:resnet50", 100, [(1024, 7), (2048, 4)]),
        ("timm:tf_efficientnet_b0", 96, [(112, 6), (1280, 3)]),
    ],
)
def test_stages_are_found_in_unedited_networks(name, size, shapes):
    model = timm.create_model(name[5:]) if ":" in name else torchvision.models.get_model(name)
    maps, _ = FeatureTap(model, Size(size, size), 16)(torch.zeros(1, 3, size, size))
    assert [feature.shape[1:3] for feature in maps] == shapes


def test_a_run_logs_each_term_trains_the_projections_and_saves_only_the_student(base, teacher, out):
    flags = [*base, *teacher, "--teacher_logit_weight", 0.5, "--teacher_input_image_size", 24, "--epochs", 2]
    run, batches = inputs_seen(out, *flags, "--save_freq", 1)
    loss, label, logit, feature = (run.column(f"{name}_loss")[0] for name in ("train", "label", "logit", "feature"))
    assert loss == pytest.approx(label + 0.5 * logit + 2 * feature) and batches[0].shape[-1] == 16
    first, last = (run.checkpoint(f"checkpoint_000{epoch}.pth")["training"]["objective"] for epoch in (1, 2))
    assert not torch.equal(first[PROJECTION], last[PROJECTION]) and run.weights.keys() == Net(3).state_dict().keys()


@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_a_teacher_runs_at_the_size_that_its_file_records(base, trained, tmp_path, kind):
    file = trained.folder / "best.pth"
    if kind == "export":
        tool("export", file, file := tmp_path / "teacher.safetensors")
    flags = [*base, "--input_image_size", 8, "--teacher_arch", NET, "--teacher_load_parameters_from", file]
    run, batches = inputs_seen(tmp_path / "own", *flags, phase="eval")
    assert batches[3].shape[2:] == (16, 16)  # The teacher's fourth batch. Validation has only two.
    assert f"Teacher: {NET} with {file}, at 16 px" in run.output
    loader_test = train(tmp_path / "loader", *flags, "--dataloader_testing")
    assert Image.open(loader_test.folder / "batch.png").width == 8 * (16 + 2)  # Eight images with their frames.
    own, students = (train(tmp_path / str(size), *flags, "--teacher_input_image_size", size) for size in (16, 8))
    assert difference(run.weights, own.weights) == 0 < difference(run.weights, students.weights)


def test_a_teacher_with_published_weights_has_their_size_and_bare_weights_have_the_students(base, tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "weights")
    flags = [*base, "--teacher_load_parameters_from", tmp_path / "weights", "--teacher_arch"]
    side = timm.models.get_pretrained_cfg("test_resnet.r160_in1k").input_size[1]
    assert train(tmp_path / "tagged", *flags, "timm:test_resnet.r160_in1k").options["teacher_input_image_size"] == side
    assert "at the student's size" in train(tmp_path / "bare", *flags, "timm:test_resnet").output


def test_errors_about_the_teacher_say_so(base, trained, tmp_path, out):
    torch.save(Memoriser(3).state_dict(), tmp_path / "linear")
    for arch, file, size in [
        (NET, tmp_path / "missing", 16),
        (NET, put_text(tmp_path / "damaged", "no weights"), 16),
        ("resnet18", trained.folder / "best.pth", 16),
        ("resnet1", tmp_path / "linear", 16),
        ("timm:resnet18.no_such_tag", tmp_path / "linear", 16),
        (f"{MODELS}:Memoriser", tmp_path / "linear", 20),
    ]:
        flags = ["--teacher_arch", arch, "--teacher_load_parameters_from", file, "--teacher_input_image_size", size]
        message = refusal(out, *base, *flags)
        assert "the teacher" in message
    assert "--teacher_input_image_size" in message


def test_a_long_input_grows_through_its_stages_beside_a_larger_teacher(base, teacher, out):
    flags = [*base, *teacher, "--input_image_size", "64x96", "--progressive_resize", 32, "--epochs", 4]
    run, batches = inputs_seen(out, *flags, "--teacher_input_image_size", 128)
    assert [batch.shape[2:] for batch in batches[::4]] == [(32, 48), (40, 64), (56, 80), (64, 96)]
    assert len(run.column("feature_loss")) == 4


@pytest.mark.parametrize("seed", range(5))
def test_no_epoch_loads_larger_images_than_the_loader_has_room_for(seed):
    rng = random.Random(seed)
    for _ in range(20):
        height, width, teachers = (rng.randint(16, 300) for _ in range(3))
        flags = f"--input_image_size {height}x{width} --progressive_resize {rng.randint(8, min(height, width))} "
        flags += f"--epochs {rng.randint(1, 30)} --teacher_load_parameters_from t --teacher_input_image_size {teachers}"
        opt = parse_cmd_options(flags.split())
        sizes = [loaded_size(opt, training_size(opt, epoch)) for epoch in range(opt.epochs)]
        assert largest_loaded_size(opt) == tuple(map(max, zip(*sizes, strict=True)))


def test_a_model_can_supply_its_own_stages(base, teacher, out):
    own = f"{MODELS}:OwnStages"
    run = train(out, *base, *teacher, "--arch", own, "--teacher_arch", own, "--target_downsample_ratio", 5)
    assert run.checkpoint()["training"]["objective"][PROJECTION].shape == (5, 5, 1, 1)


def test_a_transformer_is_distilled_by_its_logits_and_mismatches_are_refused(base, tmp_path, out):
    for classes in 3, 4:
        torch.save(
            timm.create_model("test_vit", num_classes=classes, img_size=32).state_dict(), tmp_path / f"{classes}"
        )
    flags = [*base, "--teacher_arch", "timm:test_vit", "--teacher_input_image_size", 32]
    assert "(N, 1000) and the student's (N, 3)" in refusal(out, *flags, "--teacher_pretrained")
    flags += ["--teacher_load_parameters_from"]
    assert "(N, 4) and the student's (N, 3)" in refusal(out, *flags, tmp_path / "4")
    stages = ["--teacher_feature_weight", 1, "--target_downsample_ratio", 4]
    assert "[(16, 4, 4)] and the teacher has []" in refusal(out, *flags, tmp_path / "3", *stages)
    assert train(out, *flags, tmp_path / "3").column("logit_loss")[0] > 0


@pytest.mark.parametrize("flags", ["--precision bf16", "--apex_opt_level O2", "--apex_opt_level O3"])
def test_two_ranks_distil_in_each_precision(base, teacher, tmp_path, flags):
    flags = flags.split() + ["--apex", "--apex_loss_scale", 64] * ("apex" in flags)
    shared = [*base, *teacher, "--teacher_input_image_size", 24, "--sync_bn"]
    run = launch("hand", 2, tmp_path / "two", *shared, "--precision", "auto", *flags)
    assert 0 < difference(run.weights, train(tmp_path / "one", *shared).weights) < 0.02


def test_stages_are_found_in_a_long_image():
    maps, _ = FeatureTap(torchvision.models.resnet18(), Size(32, 128), 16)(torch.zeros(1, 3, 32, 128))
    assert [feature.shape[1:] for feature in maps] == [(256, 2, 8), (512, 1, 4)]


def test_a_teacher_with_other_classes_teaches_by_features_alone(base, trained, teacher, tmp_path):
    torch.save(trained.weights | {"head.weight": torch.ones(7, 16), "head.bias": torch.ones(7)}, tmp_path / "seven")
    torch.save({name: x for name, x in trained.weights.items() if "head" not in name}, tmp_path / "headless")
    torch.save(trained.checkpoint() | {"classes": ["x", "y", "z"]}, tmp_path / "renamed")
    flags = [*base, *teacher, "--teacher_logit_weight", 0, "--teacher_load_parameters_from"]
    wanted = train(tmp_path / "same", *flags, trained.folder / "latest.pth").column("feature_loss")
    for name in "seven", "headless", "renamed":
        assert train(tmp_path / f"by {name}", *flags, tmp_path / name).column("feature_loss") == wanted
    assert "--teacher_logit_weight 0" in refusal(
        tmp_path / "no", *flags, tmp_path / "seven", "--teacher_logit_weight", 1
    )
