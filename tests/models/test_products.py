import copy

import pytest
import torch
from mmengine.analysis import FlopAnalyzer

import sam_peft.plugin  # noqa: F401
from sam_peft.models.sam.encoder import SAMBackbone
from sam_peft.models.sam.products import PreparedLinear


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


@torch.no_grad()
def test_a_backbone_that_has_run_can_be_copied_and_given_other_weights(tiny_sam):
    backbone, pixels = SAMBackbone(tiny_sam), torch.randn(1, 3, 64, 64)
    before = backbone(pixels)[-1]
    other = copy.deepcopy(backbone)
    assert torch.equal(other(pixels)[-1], before)
    doubled = {k: v * (1 + ("lin2" in k)) for k, v in other.state_dict().items()}
    other.load_state_dict(doubled)
    assert not torch.allclose(other(pixels)[-1], before, atol=1e-3)


def test_mmengine_can_trace_a_backbone_that_has_run(tiny_sam):
    backbone, pixels = SAMBackbone(tiny_sam), torch.randn(1, 3, 64, 64)
    backbone(pixels)
    assert FlopAnalyzer(backbone, pixels).total() > 4 * 16 * 12 * 32**2  # the blocks' linear layers
