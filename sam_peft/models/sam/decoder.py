"""SAM's prompt encoder and mask decoder, on an embedding of any size."""

import torch
from segment_anything.modeling import MaskDecoder, PromptEncoder, TwoWayTransformer
from torch import Tensor, nn

from sam_peft.models.sam.encoder import PATCH
from sam_peft.models.sam.weights import SAMWeights

STRIDE = 4  # pixels for each cell of a decoded mask


class SAMDecoder(nn.Module):
    """One copy of SAM's decoder for its single-mask output. The prompt encoder stays frozen."""

    def __init__(self, weights: SAMWeights, trainable: bool = True) -> None:
        super().__init__()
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
        weights.fill(self.prompt_encoder, "prompt_encoder.")
        weights.fill(self.mask_decoder, "mask_decoder.", copy=True)
        self.prompt_encoder.requires_grad_(False)
        self.mask_decoder.requires_grad_(trainable)
        self.mask_decoder.output_hypernetworks_mlps[1:].requires_grad_(False)

    def embed_points(self, points: Tensor, grid: tuple[int, int]) -> Tensor:
        """One positive point (x, y in pixels) for each mask: (B, 2) to (B, 2, C)."""
        prompts = self.prompt_encoder
        with torch.autocast(points.device.type, enabled=False):
            places = prompts.pe_layer.forward_with_coords(
                points[:, None] + 0.5, (grid[0] * PATCH, grid[1] * PATCH)
            )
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
        with torch.autocast(embedding.device.type, enabled=False):
            places = self.prompt_encoder.pe_layer((h, w))[None]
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
