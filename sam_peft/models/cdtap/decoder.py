"""SAM's frozen decoder with one more output token, steered by a dense embedding."""

import torch
from segment_anything.modeling.mask_decoder import MLP
from torch import Tensor, nn

from sam_peft.models.sam.decoder import SAMDecoder, apply_kernels
from sam_peft.models.sam.weights import SAMWeights


class PromptedDecoder(nn.Module):
    """Section III-B's high-level token and its MLP, and section III-D's use of the embedding.

    Args:
        tokens: The number of high-level tokens: one, or one for each class where no dense
            embedding tells the classes apart. With none, SAM's own mask token is read.
        dense_dim: The dense embedding's channels, or 0 if there is none.
    """

    def __init__(self, weights: SAMWeights, tokens: int, dense_dim: int) -> None:
        super().__init__()
        self.decoder = SAMDecoder(weights, trainable=False)
        dim, mask_dim = self.decoder.dim, self.decoder.mask_dim
        self.token = nn.Parameter(torch.randn(tokens, 1, dim)) if tokens else None
        self.mlp = MLP(dim, dim, mask_dim, 3) if tokens else None
        self.to_prompt = nn.Conv2d(dense_dim, dim, 4, 4) if dense_dim else None
        self.to_gate = nn.Conv2d(dense_dim, mask_dim, 1) if dense_dim else None

    def forward(self, embedding: Tensor, fused: Tensor | None, dense: Tensor | None) -> Tensor:
        """Logits (C, 1, 4 h, 4 w) for one image's `embedding` (1, ., h, w) and `fused` features."""
        if self.to_prompt is not None:
            embedding = embedding + 0.1 * self.to_prompt(dense)
        token: Tensor | None = self.token
        if token is not None:
            classes = max(len(token), len(embedding))
            token, embedding = token.expand(classes, -1, -1), embedding.expand(classes, -1, -1, -1)
        tokens, features = self.decoder(embedding, token)
        if fused is not None:
            features = features + fused
        if self.to_gate is not None:
            features = features * self.to_gate(dense).sigmoid()
        kernels = self.decoder.kernel(tokens) if self.mlp is None else self.mlp(tokens[:, -1:])
        return apply_kernels(kernels, features)
