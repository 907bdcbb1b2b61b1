import copy

import pytest
import torch
from mmengine.analysis import FlopAnalyzer

import sam_peft.plugin  # noqa: F401
from sam_peft.models.sam import precision
from sam_peft.models.sam.encoder import SAMBackbone
from sam_peft.models.sam.products import ONEDNN, PreparedLinear
from sam_peft.models.sam.pyramid import SAMPyramid


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.04)])
def test_outputs_and_gradients_are_those_of_the_layer(dtype, tolerance):
    torch.manual_seed(0)
    layer = torch.nn.Linear(48, 80).requires_grad_(False)
    x, weights = torch.randn(2, 7, 5, 48).transpose(1, 2).requires_grad_(), torch.randn(80)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        ours = PreparedLinear(layer.weight, layer.bias, dtype)(x)
    theirs = layer(x)
    assert ours.dtype == dtype
    assert (ours - theirs).abs().max() < tolerance
    for loss in torch.sum, lambda y: (y * weights).square().mean():  # a broadcast gradient first
        a, b = (torch.autograd.grad(loss(y), x, retain_graph=True)[0] for y in (ours, theirs))
        assert (a - b).abs().max() < tolerance * b.abs().max()


needs_onednn = pytest.mark.skipif(not ONEDNN, reason="integer products need oneDNN on x86")


@needs_onednn
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_integers_keep_each_token_whatever_the_size_of_the_others(dtype):
    torch.manual_seed(0)
    weight = torch.randn(80, 96) * torch.logspace(-1, 0, 80)[:, None]
    x = (torch.randn(3, 40, 96) * torch.logspace(-9, 3, 40)[:, None]).transpose(0, 1)
    ours, theirs = PreparedLinear(weight, None, dtype, integers=True)(x), x @ weight.T
    assert ours.dtype == dtype
    assert ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max() < 0.04


@needs_onednn
def test_integers_neither_overflow_nor_divide_by_zero():
    weight, bias = torch.tensor([[2.0], [-3.0], [0.0]]).repeat(1, 256), torch.tensor([1.0, 2, 3])
    x = torch.tensor([[0.5], [-0.5], [0.0]]).repeat(1, 256)
    made = PreparedLinear(weight, bias, torch.float32, integers=True)(x)
    assert made.flatten().tolist() == pytest.approx([257, -382, 3, -255, 386, 3, 1, 2, 3], rel=1e-5)


@needs_onednn
@torch.no_grad()
def test_auto_takes_integers_only_to_predict_where_bfloat16_is_slow(tiny_sam, monkeypatch):
    backbone, pixels = SAMBackbone(tiny_sam).eval(), torch.randn(1, 3, 64, 64)

    def embed(asked, fast):
        monkeypatch.setattr(precision, "_has_fast_bfloat16", lambda device: fast)
        with precision.autocast(pixels.device, asked):
            return backbone(pixels)[-1]

    exact, rounded = backbone(pixels)[-1], embed("auto", False)
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.03
    assert torch.equal(backbone(pixels)[-1], exact)
    assert torch.equal(embed("float32", False), exact)
    assert torch.equal(embed("int8", False), rounded)
    assert torch.equal(embed("auto", True), embed("bfloat16", False))
    with torch.enable_grad():
        assert torch.allclose(embed("int8", False), exact, atol=1e-5)
    backbone.train()
    assert torch.equal(embed("int8", False), exact)


@torch.no_grad()
def test_a_backbone_that_has_run_can_be_copied_and_given_other_weights(tiny_sam):
    backbone, pixels = SAMBackbone(tiny_sam), torch.randn(1, 3, 64, 64)
    before = backbone(pixels)[-1]
    other = copy.deepcopy(backbone)
    assert torch.equal(other(pixels)[-1], before)
    doubled = {k: v * (1 + ("lin2" in k)) for k, v in other.state_dict().items()}
    other.load_state_dict(doubled)
    assert not torch.allclose(other(pixels)[-1], before, atol=1e-3)


def test_an_adapted_backbone_compiles_to_one_graph(tiny_sam):
    adapters = {"dsga": {"type": "DSGA", "zero_init": False}, "lora": {"type": "LoRA"}}
    backbone = SAMPyramid(weights=tiny_sam, adapters=adapters, precision="float32").eval()
    pixels = torch.randn(1, 3, 64, 64)
    compiled = torch.compile(backbone, backend="eager", fullgraph=True)
    assert torch.allclose(compiled(pixels)[-1], backbone(pixels)[-1], atol=1e-4)


def test_mmengine_can_trace_a_backbone_that_has_run(tiny_sam):
    backbone, pixels = SAMBackbone(tiny_sam), torch.randn(1, 3, 64, 64)
    backbone(pixels)
    assert FlopAnalyzer(backbone, pixels).total() > 4 * 16 * 12 * 32**2  # the blocks' linear layers
