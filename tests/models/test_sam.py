"""The backbone and decoder against stock segment-anything."""

import pytest
import torch
from segment_anything import sam_model_registry

import sam_peft.plugin  # noqa: F401
from sam_peft.errors import UserError
from sam_peft.evaluation.cost import flop_counter
from sam_peft.models.sam.attention import grid_attention
from sam_peft.models.sam.decoder import SAMDecoder, apply_kernels
from sam_peft.models.sam.encoder import SAMBackbone, build_encoder
from sam_peft.models.sam.weights import SAMWeights

ADAPTERS = {"dsga": {"type": "DSGA"}, "lora": {"type": "LoRA"}}


@pytest.fixture(scope="module")
def real():
    backbone = SAMBackbone("vit_b", ADAPTERS).eval()
    stock = sam_model_registry["vit_b"]().eval()
    stock.load_state_dict(backbone.weights.tensors)
    return backbone, stock


@torch.no_grad()
def test_real_encoder_and_decoder_equal_stock(real):
    backbone, stock = real
    torch.manual_seed(0)
    pixels = torch.nn.functional.interpolate(torch.randn(1, 3, 32, 32), 1024, mode="bicubic")
    embedding = stock.image_encoder(pixels)
    assert (backbone(pixels)[-1] - embedding).abs().max() < 1e-4

    decoder = SAMDecoder(backbone.weights, pixel_scale=True)
    points = torch.tensor([[100.0, 700.0], [512.0, 30.0]])
    for given in points, None:
        clicks = None if given is None else (given[:, None], torch.ones(2, 1))
        sparse, dense = stock.prompt_encoder(clicks, None, None)
        places = stock.prompt_encoder.get_dense_pe()
        masks, iou = stock.mask_decoder(embedding, places, sparse, dense, False)
        prompts = None if given is None else decoder.embed_points(given, (64, 64))
        tokens, features = decoder(embedding.expand(len(sparse), -1, -1, -1), prompts)
        assert (apply_kernels(decoder.kernel(tokens), features) - masks).abs().max() < 1e-4
        assert (decoder.quality(tokens) - iou[:, 0]).abs().max() < 1e-4


@torch.no_grad()
def test_real_weights_segment_a_disc(real):
    """Fails if a rename put a tensor of the right shape in the wrong place."""
    backbone, _ = real
    y, x = torch.meshgrid(torch.arange(224), torch.arange(224), indexing="ij")
    disc = (x - 90) ** 2 + (y - 130) ** 2 < 50**2
    decoder = SAMDecoder(backbone.weights, pixel_scale=True)
    embedding = backbone((disc * 3.0 - 1.5).expand(1, 3, -1, -1))[-1]
    prompts = decoder.embed_points(torch.tensor([[90.0, 130.0]]), (14, 14))
    tokens, features = decoder(embedding, prompts)
    found, truth = apply_kernels(decoder.kernel(tokens), features)[0, 0] > 0, disc[2::4, 2::4]
    assert (found & truth).sum() / (found | truth).sum() > 0.85


def test_attention_on_a_large_oblong_grid_is_the_same_with_and_without_gradients():
    torch.manual_seed(0)
    qkv, tables = torch.randn(2, 40, 60, 3 * 16), torch.randn(2, 127, 8)
    with flop_counter() as counter:
        plain = grid_attention(qkv, 2, *tables)
    learning = grid_attention(qkv.clone().requires_grad_(), 2, *tables)
    assert (plain - learning).abs().max() < 1e-4
    assert counter.get_total_flops() == 2 * 2 * 2400 * 16 * (2 * 2400 + 40 + 60)


def test_parameter_counts(real):
    adapters = real[0].adapters
    linear = sum(p.numel() for name, p in adapters.dsga.named_parameters() if name.count(".") == 2)
    assert linear == 3_995_136
    assert sum(p.numel() for p in adapters.dsga.parameters()) == linear + 12 * (8 + 3)
    assert sum(p.numel() for p in adapters.lora.parameters()) == 294_912
    assert not any(p.requires_grad for p in real[0].encoder.parameters())


def test_both_file_formats_are_the_same_weights(real, tmp_path):
    torch.save(real[1].state_dict(), tmp_path / "sam_vit_b.pth")
    assert SAMWeights(str(tmp_path / "sam_vit_b.pth")).identity == real[0].weights.identity


@torch.no_grad()
@pytest.mark.parametrize("h, w", [(14, 14), (5, 31), (1, 1), (28, 17)])
def test_any_size_equals_stock_with_sliced_tables(tiny_sam, h, w):
    stock = build_encoder(SAMWeights(tiny_sam))
    top, left = (64 - h) // 2, (64 - w) // 2
    stock.pos_embed.data = stock.pos_embed[:, top : top + h, left : left + w]
    for block in stock.blocks:
        if not block.window_size:
            block.attn.rel_pos_h.data = block.attn.rel_pos_h[64 - h : 63 + h]
            block.attn.rel_pos_w.data = block.attn.rel_pos_w[64 - w : 63 + w]
    pixels = torch.randn(2, 3, 16 * h, 16 * w, generator=torch.Generator().manual_seed(0))
    ours = SAMBackbone(tiny_sam, ADAPTERS).eval()(pixels)[-1]
    torch.testing.assert_close(ours, stock(pixels), atol=1e-4, rtol=0)


@torch.no_grad()
def test_larger_than_the_position_table_and_ragged(tiny_sam):
    early, embedding = SAMBackbone(tiny_sam)(torch.zeros(1, 3, 33, 1100))
    assert (early.shape, embedding.shape) == ((1, 32, 3, 69), (1, 64, 3, 69))


def test_checkpointing_keeps_the_gradients(tiny_sam):
    gradients = []
    for with_cp in False, True:
        torch.manual_seed(0)
        backbone = SAMBackbone(tiny_sam, ADAPTERS, with_cp=with_cp)
        backbone(torch.randn(1, 3, 64, 80))[-1][:, 0].sum().backward()
        gradients.append([p.grad for p in backbone.adapters.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "name", ["image_encoder.blocks.2.mlp.lin1.bias", "image_encoder.pos_embed"]
)
def test_a_missing_weight_is_an_error(tiny_sam, tmp_path, name):
    tensors = torch.load(tiny_sam)
    del tensors[name]
    torch.save(tensors, tmp_path / "cut.pth")
    with pytest.raises(UserError, match=name.removeprefix("image_encoder.")):
        SAMBackbone(str(tmp_path / "cut.pth"))
