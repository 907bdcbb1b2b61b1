"""SAM's prompt encoder and mask decoder, on an embedding of any size."""

import torch
from segment_anything.modeling import MaskDecoder, PromptEncoder, TwoWayTransformer
from torch import Tensor, nn

from sam_peft.models.sam.encoder import PATCH
from sam_peft.models.sam.norm import fuse_norms
from sam_peft.models.sam.weights import SAMWeights

STRIDE = 4  # pixels for each cell of a decoded mask


class SAMDecoder(nn.Module):
    """One copy of SAM's decoder for its single-mask output. The prompt encoder stays frozen.

    With `pixel_scale`, a small embedding gets the middle of the positional encoding of SAM's
    1024 px frame, so that a point prompt reaches as far as SAM expects. Otherwise the encoding is
    stretched over the embedding. The two are the same at 1024 px.
    """

    def __init__(
        self, weights: SAMWeights, trainable: bool = True, pixel_scale: bool = False
    ) -> None:
        super().__init__()
        self.pixel_scale = pixel_scale
        self.dim = weights.shape("mask_decoder.iou_token.weight")[1]
        self.mask_dim = self.dim // 8
        mlp_dim = weights.shape("mask_decoder.transformer.layers.0.mlp.lin1.weight")[0]
        iou_dim = weights.shape("mask_decoder.iou_prediction_head.layers.0.weight")[0]
        with torch.device("meta"):
            self.prompt_encoder = PromptEncoder(self.dim, (64, 64), (1024, 1024), 16)
            self.mask_decoder = MaskDecoder(
                transformer_dim=self.dim,
                transformer=TwoWayTransformer(2, self.dim, 8, mlp_dim),
                iou_head_hidden_dim=iou_dim,
            )
            fuse_norms(self.mask_decoder.output_upscaling)
        weights.fill(self.prompt_encoder, "prompt_encoder.")
        weights.fill(self.mask_decoder, "mask_decoder.", copy=True)
        self.prompt_encoder.requires_grad_(False)
        self.mask_decoder.requires_grad_(trainable)
        self.mask_decoder.output_hypernetworks_mlps[1:].requires_grad_(False)

    def _encode_places(self, x: Tensor, y: Tensor, grid: tuple[int, int]) -> Tensor:
        """SAM's positional encoding (..., C) of coordinates in tokens on a `grid`."""
        h, w = (64, 64) if self.pixel_scale else grid
        unit = torch.broadcast_tensors((x - grid[1] / 2) / w + 0.5, (y - grid[0] / 2) / h + 0.5)
        with torch.autocast(x.device.type, enabled=False):
            return self.prompt_encoder.pe_layer._pe_encoding(torch.stack(unit, -1))

    def embed_points(self, points: Tensor, grid: tuple[int, int]) -> Tensor:
        """One positive point (x, y in pixels) for each mask: (B, 2) to (B, 2, C)."""
        prompts = self.prompt_encoder
        x, y = ((points[:, None] + 0.5) / PATCH).unbind(2)
        places = self._encode_places(x, y, grid)
        padding = prompts.not_a_point_embed.weight.expand_as(places)
        return torch.cat([places + prompts.point_embeddings[1].weight, padding], 1)

    def forward(self, embedding: Tensor, prompts: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Decode each embedding (B, C, h, w) with its own prompt tokens (B, P, C).

        A dense prompt is whatever the caller has added to `embedding`. Returns the tokens
        (B, 5 + P, C: quality, four masks, prompts) and the mask features (B, C / 8, 4 h, 4 w).
        """
        decoder = self.mask_decoder
        batch, _, h, w = embedding.shape
        tokens = torch.cat([decoder.iou_token.weight, decoder.mask_tokens.weight])
        tokens = tokens.expand(batch, -1, -1)
        if prompts is not None:
            tokens = torch.cat([tokens, prompts], 1)
        rows, columns = (torch.arange(n, device=embedding.device) + 0.5 for n in (h, w))
        places = self._encode_places(columns, rows[:, None], (h, w)).movedim(2, 0)[None]
        embedding = embedding + self.prompt_encoder.no_mask_embed.weight[..., None, None]
        tokens, image = decoder.transformer(embedding, places, tokens)
        return tokens, decoder.output_upscaling(image.unflatten(1, (h, w)).movedim(3, 1))

    def kernel(self, tokens: Tensor) -> Tensor:
        """(B, 1, C / 8): the weights that turn mask features into SAM's single mask."""
        return self.mask_decoder.output_hypernetworks_mlps[0](tokens[:, 1:2])

    def quality(self, tokens: Tensor) -> Tensor:
        """(B,): the predicted IoU of that mask."""
        return self.mask_decoder.iou_prediction_head(tokens[:, 0])[:, 0].float()


def apply_kernels(kernels: Tensor, features: Tensor) -> Tensor:
    """Mask logits (B, M, H, W) in float32, from kernels (B, M, c) and features (B, c, H, W)."""
    return (kernels @ features.flatten(2)).unflatten(2, features.shape[2:]).float()


def token_kernels(dim: int, maps: int, channels: int) -> nn.Sequential:
    """New layers from an output token (B, dim) to kernels (B, maps, channels)."""
    return nn.Sequential(
        nn.LayerNorm(dim, elementwise_affine=False),
        nn.Linear(dim, maps * channels),
        nn.Unflatten(1, (maps, channels)),
    )
