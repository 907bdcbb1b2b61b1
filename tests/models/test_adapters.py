"""What holds for every registered adapter, and for the example in the docs."""

import re
import sys
from pathlib import Path

import pytest
import torch

import sam_peft
from sam_peft.engine.adapter_file import write_adapter
from sam_peft.engine.configs import DEFAULT_CONFIG, Options, load_config
from sam_peft.engine.training import train
from sam_peft.errors import UserError
from sam_peft.models.adapters.lora import FullLoRA
from sam_peft.models.adapters.protocol import Adapter
from sam_peft.models.sam.encoder import SAMBackbone
from sam_peft.registry import MODELS, build_part

KINDS = sorted(name for name, kind in MODELS.module_dict.items() if issubclass(kind, Adapter))
SUBSETS = {name: {name: {"type": name}} for name in KINDS}
SUBSETS["all"] = {name: {"type": name} for name in KINDS}
every_subset = pytest.mark.parametrize("adapters", SUBSETS.values(), ids=SUBSETS)


def pixels(h=80, w=112):
    return torch.randn(2, 3, h, w, generator=torch.Generator().manual_seed(0))


def backward(backbone):
    backbone.zero_grad()
    embedding = backbone(pixels())[-1]
    (embedding * torch.arange(embedding.numel()).sin().view_as(embedding)).sum().backward()


def disturb(backbone):
    torch.manual_seed(0)
    for parameter in backbone.adapters.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)


@every_subset
@pytest.mark.parametrize("size", [(16, 16), (80, 112), (250, 40)])
def test_starts_equal_to_sam(tiny_sam, adapters, size):
    adapted, plain = SAMBackbone(tiny_sam, adapters), SAMBackbone(tiny_sam)
    torch.testing.assert_close(adapted(pixels(*size)), plain(pixels(*size)))


@every_subset
def test_every_parameter_gets_a_gradient_after_one_step(tiny_sam, adapters):
    torch.manual_seed(0)
    backbone = SAMBackbone(tiny_sam, adapters)
    backward(backbone)
    torch.optim.Adam(backbone.adapters.parameters(), 1e-2).step()
    backward(backbone)
    assert not [name for name, p in backbone.adapters.named_parameters() if not p.grad.any()]
    assert all(parameter.grad is None for parameter in backbone.encoder.parameters())


@every_subset
def test_checkpointing_keeps_the_gradients(tiny_sam, adapters):
    backbone, gradients = SAMBackbone(tiny_sam, adapters), []
    disturb(backbone)
    for backbone.with_cp in False, True:
        torch.manual_seed(1)
        backward(backbone)
        gradients.append([parameter.grad for parameter in backbone.adapters.parameters()])
    torch.testing.assert_close(*gradients)


@every_subset
def test_saves_and_loads(tiny_sam, adapters, tmp_path):
    config = load_config(DEFAULT_CONFIG, Options(weights=tiny_sam)).model.to_dict()
    config["backbone"]["adapters"] = adapters
    model = build_part(config).eval()
    untrained = model.backbone(pixels())[-1]
    disturb(model.backbone)
    write_adapter(tmp_path / "adapter.safetensors", model, config)
    loaded = sam_peft.load(tmp_path, device="cpu").module.backbone(pixels())[-1]
    assert torch.equal(loaded, model.backbone(pixels())[-1])
    assert not torch.allclose(loaded, untrained, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_only_chosen_blocks_change(tiny_sam, kind):
    adapted = SAMBackbone(tiny_sam, {"one": {"type": kind, "blocks": [2]}}, range(4)).eval()
    disturb(adapted)
    plain = SAMBackbone(tiny_sam, out_indices=range(4))
    same = [torch.equal(*pair) for pair in zip(adapted(pixels()), plain(pixels()), strict=True)]
    assert same == [True, True, False, False, False]
    with pytest.raises(UserError, match="blocks run from 0 to 3"):
        SAMBackbone(tiny_sam, {"one": {"type": kind, "blocks": [4]}})


@pytest.mark.parametrize(
    ("kind", "count"),
    [("Bottleneck", 7_100_928), ("LoRA", 294_912), ("DSGA", 3_995_268), ("VPT", 12 * 768 * 14**2)],
)
def test_parameters_at_vit_b_size(kind, count):
    adapter = build_part({"type": kind}, dim=768)
    assert 12 * len(adapter.points) * sum(p.numel() for p in adapter.parameters()) == count


def test_full_lora_at_vit_b_size():
    parts = [build_part({"type": "FullLoRA"}, dim=768, point=point) for point in FullLoRA.points]
    assert 12 * sum(p.numel() for part in parts for p in part.parameters()) == 1_179_648
    parts[0].up.data.fill_(1)
    query, key, value = torch.mm(*parts[0].factors()).chunk(3)
    assert not key.any() and not torch.allclose(query, value)


@pytest.mark.parametrize("names", [["FullLoRA"], ["FullLoRA", "FullLoRA"], ["LoRA", "FullLoRA"]])
def test_merged_weights_follow_the_adapter(tiny_sam, names):
    adapters = {str(i): {"type": name, "alpha": 16} for i, name in enumerate(names)}
    backbone, calls = SAMBackbone(tiny_sam, adapters).eval(), []
    backbone.adapters[str(len(names) - 1)]["lin10"].register_forward_hook(
        lambda *_: calls.append(1)
    )

    def halve(backbone):
        backbone.adapters[str(len(names) - 1)]["lin20"].gain /= 2

    for change in disturb, disturb, halve:
        change(backbone)
        with torch.no_grad():
            merged = backbone(pixels())
        torch.testing.assert_close(merged, backbone(pixels()), atol=1e-4, rtol=1e-4)
    assert len(calls) == 3


def test_the_example_in_the_docs(tiny_sam, discs, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "adapters.md").read_text(encoding="utf-8")
    subset, module, config = re.findall("```python\n(.*?)```", page, re.DOTALL)
    for name, text in ("subset", subset), ("parallel", module), ("parallel_lora", config):
        (tmp_path / f"{name}.py").write_text(text)
    options = Options(tmp_path / "run", discs, weights=tiny_sam)
    assert load_config(tmp_path / "subset.py", options).model.backbone.adapters.dsga is None

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(MODELS, "_module_dict", dict(MODELS.module_dict))
    options.cfg_options = {"train_cfg.max_iters": 2, "quiet": True}
    train(tmp_path / "parallel_lora.py", options)
    del sys.modules["parallel"]
    adapters = sam_peft.load(tmp_path / "run").module.backbone.adapters
    assert list(adapters) == ["lora", "parallel"]
    assert adapters["parallel"]["mlp0"].branch[2].weight.any()
