"""The backbone and the loss that models of mmseg and mmdet take."""

import pytest
import torch
import torch.nn.functional as F
from mmengine.model import Sequential

import sam_peft.plugin  # noqa: F401
from sam_peft.errors import UserError
from sam_peft.models.losses.decode import CombinedDecodeLoss, one_against_rest
from sam_peft.models.losses.one_hot import OneHot
from sam_peft.models.sam.pyramid import SAMPyramid

LORA = {"lora": {"type": "LoRA"}}


def test_pyramid_has_a_map_for_each_stride(tiny_sam):
    maps = SAMPyramid(8, weights=tiny_sam, adapters=LORA)(torch.randn(2, 3, 64, 96))
    assert [own.shape for own in maps] == [(2, 8, 64 // s, 96 // s) for s in (4, 8, 16, 32)]
    for wrong in {"out_indices": (0, 1, 2, 9)}, {"strides": (4, 12)}:
        with pytest.raises(UserError, match="SAMPyramid"):
            SAMPyramid(weights=tiny_sam, **wrong)


def test_pyramid_saves_no_base_weight_and_refuses_another_base(tiny_sam, tmp_path):
    first, second = (torch.nn.Sequential(SAMPyramid(8, weights=tiny_sam)) for _ in range(2))
    state, pixels = first.state_dict(), torch.randn(1, 3, 32, 32)
    assert not any(".encoder." in name for name in state)
    second.load_state_dict(state)
    torch.testing.assert_close(second(pixels), first(pixels))
    torch.save({k: v + 1 for k, v in torch.load(tiny_sam).items()}, tmp_path / "other.pth")
    other = torch.nn.Sequential(SAMPyramid(8, weights=str(tmp_path / "other.pth")))
    with pytest.raises(UserError, match="not the base weights"):
        other.load_state_dict(state)


def test_a_parents_initialisation_leaves_the_base(tiny_sam):
    pyramid = SAMPyramid(8, weights=tiny_sam)
    Sequential(pyramid, init_cfg={"type": "Constant", "layer": "Linear", "val": 1}).init_weights()
    stock = torch.load(tiny_sam)["image_encoder.blocks.0.attn.qkv.weight"]
    assert torch.equal(pyramid.encoder.blocks[0].attn.qkv.weight, stock)


@pytest.mark.parametrize("classes", [2, 5])
def test_one_against_rest_is_the_softmax_even_when_sure(classes):
    torch.manual_seed(0)
    logits = (60 * torch.randn(2, classes, 6, 6)).requires_grad_()
    rest = [logits[:, torch.arange(classes) != own].logsumexp(1) for own in range(classes)]
    got, expected = one_against_rest(logits), logits - torch.stack(rest, 1)
    torch.testing.assert_close(got, expected)
    gradients = [torch.autograd.grad(each.sum(), logits) for each in (got, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_decode_loss_is_cross_entropy_over_the_labelled_pixels():
    torch.manual_seed(0)
    logits, labels = torch.randn(1, 2, 8, 8), torch.randint(2, (1, 8, 8))
    labels[:, :3] = 255
    loss = CombinedDecodeLoss(loss_weight=3, focal=0, dice=0, boundary=0, bce=1)
    expected = 3 * F.cross_entropy(logits, labels, ignore_index=255)
    torch.testing.assert_close(loss(logits, labels), expected)
    torch.testing.assert_close(loss(logits[:, 1:] - logits[:, :1], labels), expected)


def test_one_hot_targets_leave_mmdet_s_focal_loss_as_it_is():
    torch.manual_seed(0)
    logits, labels = torch.randn(9, 2), torch.arange(9) % 3
    loss = OneHot({"type": "mmdet.FocalLoss"})
    assert loss(logits, labels, avg_factor=4) == loss.loss(logits, labels, avg_factor=4)
