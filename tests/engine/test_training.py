import json
import logging
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from sam_peft.cli import main
from sam_peft.engine.configs import DEFAULT_CONFIG, Options, load_config
from sam_peft.engine.folds import fold_notes, split_folds
from sam_peft.engine.training import _shortened, train
from sam_peft.engine.work_folder import read_checkpoint
from sam_peft.errors import UserError
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance, Legend, Record


@pytest.fixture
def command(tiny_sam, discs, tmp_path):
    """`sam-peft train`, with the log's handler made anew for the test's own stderr."""

    def run(*more, folder=tmp_path / "run", data=discs):
        logging.getLogger("sam_peft").handlers.clear()
        arguments = ["train", data, "--work-dir", folder, "--weights", tiny_sam]
        quick = "train_cfg.max_iters=2", "model.instance_head.sampler.threshold=0.9"
        return main([*map(str, arguments), "--cfg-options", *quick, *more])

    yield run
    logging.getLogger("sam_peft").handlers.clear()


def test_training_reads_the_chosen_labels(command, discs, tmp_path, capsys):
    data = shutil.copytree(discs, tmp_path / "data")
    shutil.copy(data / "train" / "annotations.json", data / "train" / "mended.json")
    assert command(data=data) != 0
    assert command("--labels", "mended.json", data=data) == 0
    assert "Other labellings, left out" in capsys.readouterr().err


def test_a_quiet_run_shows_our_notes_and_logs_the_rest(command, tmp_path, capsys):
    assert command("default_hooks.logger.interval=1") == 0
    shown = "".join(capsys.readouterr())
    (log,) = (path.read_text() for path in tmp_path.glob("run/*/*.log"))
    for ours in "Task: objects", "Training on 3 images", "finds nothing":
        assert ours in shown and ours in log
    for theirs in "System environment", "Config:", "Iter(train)":
        assert theirs not in shown and theirs in log

    assert command() == 1
    assert "holds a finished model" in capsys.readouterr().err
    (tmp_path / "run/metrics.json").unlink()
    written = (tmp_path / "run/adapter.safetensors").stat().st_mtime_ns
    assert command("--resume") == 0
    assert (tmp_path / "run/adapter.safetensors").stat().st_mtime_ns == written
    assert "done already" in capsys.readouterr().err
    assert (tmp_path / "run/metrics.json").exists()


@pytest.mark.parametrize(
    ("typo", "message"),
    [
        ("max_iters=3", "Did you mean train_cfg.max_iters?"),
        ("trian_cfg.max_iters=3", "Did you mean train_cfg.max_iters?"),
        ("train_cfg.max_iter=3", "max_iter"),
        ("train_cfg.max_iters=many", "takes a number"),
        ("train_cfg.max_iters=0", "1 or more"),
        ("model.backbone.adapters.lora.rnak=3", "rnak"),
        ("model.backbone.adapters.lora.type=Lora", "Lora"),
        ("optim_wrapper.paramwise_cfg.lorra=0.1", "lorra"),
        ("optim_wrapper.paramwise_cfg.instance_head=0.1", "own rates: decoder"),
        ("train_dataloader.dataset.scale.crpo=3", "crpo"),
        ("default_hooks.checkpoint.intervall=3", "intervall"),
        ("model=3", "group of settings"),
        (f"load_from={__file__}", "not a checkpoint"),
        ("model.tiling.size=4096", "tiles are at most"),
        ("model.tiling.size=[224", "[224"),
    ],
)
def test_a_typo_gets_a_short_message(command, capsys, typo, message):
    assert command(typo) == 1
    said = capsys.readouterr().err
    assert said.startswith("error: ") and said.count("\n") == 1 and message in said


def test_a_run_that_diverges_fails_and_closes_its_bar(
    command, finished, tmp_path, capsys, monkeypatch
):
    closed = []

    @contextmanager
    def bar(*arguments):
        try:
            yield print
        finally:
            closed.append(True)

    monkeypatch.setattr("sam_peft.engine.hooks.progress_bar", bar)
    folder = shutil.copytree(finished, tmp_path / "run")
    assert (
        command("train_cfg.max_iters=20", "optim_wrapper.paramwise_cfg.decoder=1e30", "--overwrite")
        == 1
    )
    assert "diverged" in capsys.readouterr().err and closed
    assert (folder / "adapter.safetensors").read_bytes() == (
        finished / "adapter.safetensors"
    ).read_bytes()


def test_a_full_run_that_learns_nothing_fails(command, finished, tmp_path, capsys):
    folder = shutil.copytree(finished, tmp_path / "run")
    assert command("must_learn=True", "--overwrite") == 1
    assert "error: The model finds nothing" in capsys.readouterr().err
    assert (folder / "adapter.safetensors").read_bytes() == (
        finished / "adapter.safetensors"
    ).read_bytes()


def test_only_a_shortened_run_may_learn_nothing(options, tmp_path):
    own = tmp_path / "own.py"
    own.write_text("_base_ = 'sam_peft::dsga_lora.py'\ntrain_cfg = dict(max_iters=5)")
    runs = [(DEFAULT_CONFIG, None), ("cdtap", None), ("cdtap", 10**4), ("cdtap", 5), (own, None)]
    found = [_shortened(load_config(name, options(tmp_path, steps))) for name, steps in runs]
    assert found == [False, False, False, True, True]


def test_the_seed_chooses_the_shots_also_with_an_earlier_runs_config(tmp_path):
    load_config(DEFAULT_CONFIG, Options(seed=1)).dump(tmp_path / "run.py")
    held = Options(seed=2, cfg_options={"train_dataloader.dataset.seed": 3})
    runs = [load_config(tmp_path / "run.py", one) for one in (Options(), Options(seed=2), held)]
    assert [run.train_dataloader.dataset.seed for run in runs] == [1, 2, 3]


def test_a_config_in_the_work_folder_is_not_overwritten(fit, tmp_path):
    text = "_base_ = 'sam_peft::dsga_lora.py'\n"
    (tmp_path / "own.py").write_text(text)
    fit(tmp_path, name=tmp_path / "own.py", steps=1)
    assert (tmp_path / "own.py").read_text() == text


@pytest.fixture
def records(tmp_path):
    def record(name, labels):
        (tmp_path / name).write_text(name)
        mask = Mask.from_array(np.ones((2, 2)))
        return Record(tmp_path / name, name, (2, 2), [Instance(mask, label) for label in labels])

    return lambda *labels: [record(str(index), own) for index, own in enumerate(labels)]


@pytest.mark.parametrize("seed", range(5))
def test_copies_of_an_image_are_held_out_together(records, seed):
    images = records(*[[0]] * 5)
    shutil.copy(images[1].path, images[4].path)
    folds = ["".join(record.name for record in fold) for fold in split_folds(images, 4, seed)]
    assert sorted(folds) == ["0", "14", "2", "3"]


def test_roboflows_variants_of_a_photo_are_held_out_together(records):
    images = records(*[[0]] * 6)
    for image, photo in zip(images, "aabbbc", strict=True):
        image.path = image.path.rename(image.path.with_name(f"{photo}_jpg.rf.9f{image.name}.jpg"))
    folds = ["".join(record.name for record in fold) for fold in split_folds(images, 3, 0)]
    assert sorted(folds) == ["01", "234", "5"]


@pytest.mark.parametrize(("copies", "title", "true"), [(1, "Test", 13), (3, "Training", 18)])
def test_copies_of_training_images_are_no_test(options, discs, tmp_path, copies, title, true):
    data = shutil.copytree(discs, tmp_path / "data")
    for index in range(copies):
        shutil.copy(data / f"train/train{index}.png", data / f"test/test{index}.png")
    assert train(DEFAULT_CONFIG, options(tmp_path / "run", 2, data=data))["count/true"] == true
    report = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert f"{title} score" in report and "copies of training images" in report


def test_every_choice_of_shots_is_scored_on_the_same_images(options, discs, tmp_path):
    data = shutil.copytree(discs, tmp_path / "data")
    for index in range(2):
        shutil.copy(data / f"train/train{index}.png", data / f"test/test{index}.png")
    assert (
        train(DEFAULT_CONFIG, options(tmp_path / "run", 1, data=data, shots=1))["count/true"] == 7
    )


def test_folds_do_not_begin_with_the_checkpoint_that_is_resumed(options, tmp_path):
    train(DEFAULT_CONFIG, options(tmp_path / "first", 1))
    named = {"load_from": str(tmp_path / "first/iter_1.pth")}
    train(DEFAULT_CONFIG, options(tmp_path / "longer", 2, named), resume=True)
    named = {"load_from": str(tmp_path / "longer/iter_2.pth")}
    train(DEFAULT_CONFIG, options(tmp_path / "second", 2, named), resume=True, folds=2)
    starts = [read_checkpoint(path).load_from for path in tmp_path.glob("second/folds/*/*.pth")]
    assert starts == [None, None]


@pytest.mark.parametrize("seed", range(5))
def test_folds_part_the_images_and_share_rare_classes(records, seed):
    images = records([0], [0], [0, 1], [0], [], [1], [], [2])
    folds = split_folds(images, 2, seed)
    assert sorted(record.name for fold in folds for record in fold) == list("01234567")
    assert [len({"2", "5"} & {record.name for record in fold}) for fold in folds] == [1, 1]
    _, warning = fold_notes(folds, Legend("objects", ("pea", "bean", "lentil")))
    assert "lentil" in warning


@pytest.mark.parametrize(("labels", "folds"), [([[0], [0]], 3), ([[0], [0]], 1), ([[0], []], 2)])
def test_impossible_folds_are_refused(records, labels, folds):
    with pytest.raises(UserError, match="--folds"):
        split_folds(records(*labels), folds, 0)


def test_folds_never_see_what_they_score_and_resume(options, discs, tmp_path, monkeypatch):
    from sam_peft.datasets.few_shot import FewShotDataset
    from sam_peft.engine import training

    data = shutil.copytree(discs / "train", tmp_path / "data")
    labels = json.loads((data / "annotations.json").read_text())
    labels["categories"].append({"id": 9, "name": "rare"})
    labels["annotations"][0]["category_id"] = 9
    (data / "annotations.json").write_text(json.dumps(labels))

    seen, scored, draw, predict = [], [], FewShotDataset.__getitem__, training.predictions

    def watched_draw(dataset, key):
        seen.append({record.name for record in dataset.records})
        return draw(dataset, key)

    def watched_predictions(model, held_out, levels):
        scored.append({record.name for record in held_out})
        return predict(model, held_out, levels)

    monkeypatch.setattr(FewShotDataset, "__getitem__", watched_draw)
    monkeypatch.setattr(training, "predictions", watched_predictions)
    folder = tmp_path / "run"
    first = train(DEFAULT_CONFIG, options(folder, 1, data=data), folds=2)
    everything, *trained = seen
    assert [everything - names for names in trained] == scored
    assert scored[0] | scored[1] == everything and not scored[0] & scored[1]
    assert "show rare" in (folder / "report.html").read_text()

    shutil.rmtree(folder / "folds/2")
    kept = (folder / "folds/1/iter_1.pth").stat().st_mtime_ns
    again = train(DEFAULT_CONFIG, options(folder, 1, data=data), resume=True, folds=2)
    assert again == pytest.approx(first, nan_ok=True)
    assert (folder / "folds/1/iter_1.pth").stat().st_mtime_ns == kept
