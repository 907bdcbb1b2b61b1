"""Every shipped config. Those of CDTAP need a CNN too, and are run by its own tests."""

import pytest
import torch
import yaml
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, DefaultScope

from sam_peft.engine.comparison import METHODS, method_config
from sam_peft.engine.configs import Options, load_config
from sam_peft.patches import config_folder
from sam_peft.registry import DATASETS, PARAM_SCHEDULERS

FOLDER = config_folder()
NAMES = sorted(
    p.relative_to(FOLDER).as_posix() for p in FOLDER.rglob("*.py") if "_base_" not in p.parts
)
SMALL_PAPER = {
    "model.tiling.size": 96,
    "model.instance_head.sampler.cell": 48,
    "train_dataloader.dataset.scale.side": 96,
}
# The untrained model's prompts are noise, and decoding them all would be most of this test.
FEW_PROMPTS = {"model.instance_head.windows": [6], "model.second_look": None}


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("cdtap/")])
def test_takes_a_step_and_predicts(name, tiny_sam, discs):
    small = {"paper": SMALL_PAPER, "mixed": {}}.get(name.partition("/")[0], FEW_PROMPTS)
    config = load_config(name, Options(data=discs, weights=tiny_sam, cfg_options=small))
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(config.default_scope):
        model = MODELS.build(config.model).to(get_device())
        training, test = (
            DATASETS.build(config[f"{s}_dataloader"].dataset) for s in ("train", "test")
        )
        optimiser = build_optim_wrapper(model, config.optim_wrapper)
    if hasattr(model, "prepare"):
        model.prepare(training)

    trainable = {n: p for n, p in model.named_parameters() if p.requires_grad}
    assert bool(trainable) != name.endswith("original_sam.py")
    if trainable:
        before = {path: parameter.clone() for path, parameter in trainable.items()}
        losses = model.train_step(pseudo_collate([training[0, 0]]), optimiser)
        assert losses["loss"].isfinite()
        moved = [path for path in trainable if not torch.equal(trainable[path], before[path])]
        for adapter in config.model.backbone.get("adapters", {}):
            assert any(f"adapters.{adapter}." in path for path in moved)
        assert any("head" in path for path in moved)

    with torch.no_grad():
        (sample,) = model.eval().test_step(pseudo_collate([test[0]]))
    found = sample.pred_sem_seg.data if "pred_sem_seg" in sample else sample.pred_instances.masks
    assert found.shape[1:] == (240, 320)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_has_the_adapters_of_its_name(method):
    spelt = {"bdl": "ba_dsga_lora", "blv_s": "ba_lora_vpt_s", "blv_d": "ba_lora_vpt_d"}
    expected = set(spelt.get(method, method).split("_")) & {"ba", "dsga", "lora", "vpt"}
    for paper in False, True:
        adapters = load_config(method_config(method, paper), Options()).model.backbone.adapters
        assert set(adapters) == expected
        if "vpt" in expected:
            assert adapters.vpt.get("blocks") == ([0] if method.endswith("_s") else None)


@pytest.mark.parametrize("name", NAMES)
def test_rates_are_scaled_from_a_configs_own_batch(name):
    config = load_config(name, Options(auto_scale_lr=True))
    batch = config.train_dataloader.batch_size
    assert config.auto_scale_lr == {"enable": True, "base_batch_size": batch}


def test_the_published_schedule_is_pytorchs_warm_up_and_cosine():
    config = load_config("paper/dsga_lora", Options())
    ours, stock = (torch.optim.SGD([torch.zeros(1)], 1e-3) for _ in range(2))
    schedules = torch.optim.lr_scheduler
    phases = [schedules.LinearLR(stock, 1e-4, 1, 20), schedules.CosineAnnealingLR(stock, 180, 1e-6)]
    published = schedules.SequentialLR(stock, phases, [20])
    length = config.train_cfg.max_epochs
    with DefaultScope.overwrite_default_scope(config.default_scope):
        given = {"optimizer": ours, "end": length}
        schedule = PARAM_SCHEDULERS.build({**config.param_scheduler, **given})
    for _ in range(200):
        assert ours.param_groups[0]["lr"] == pytest.approx(stock.param_groups[0]["lr"])
        for each in ours, stock, schedule, published:
            each.step()


def test_the_model_index_lists_every_config():
    index = yaml.safe_load((FOLDER.parent / "model-index.yml").read_text())
    metafiles = [yaml.safe_load((FOLDER.parent / path).read_text()) for path in index["Import"]]
    listed = [model["Config"] for metafile in metafiles for model in metafile["Models"]]
    assert sorted(listed) == [f"configs/{name}" for name in NAMES]
