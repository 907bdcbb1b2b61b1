"""SAM's image encoder, frozen, at any input size and with hook points for adapters."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from segment_anything.modeling import ImageEncoderViT
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sam_peft.errors import UserError
from sam_peft.models.sam.attention import grid_attention, window_attention
from sam_peft.models.sam.layers import FrozenLayers, changes_weights
from sam_peft.models.sam.memory import keep_freed_pages
from sam_peft.models.sam.norm import fuse_norms
from sam_peft.models.sam.weights import SAMWeights
from sam_peft.registry import MODELS, build_part

PATCH = 16


def build_encoder(weights: SAMWeights) -> ImageEncoderViT:
    """segment-anything's encoder, with the architecture that the weights' shapes give."""
    _, grid, _, dim = weights.shape("image_encoder.pos_embed")
    depth = max(1, sum(name.endswith("rel_pos_h") for name in weights.tensors))
    tables = [weights.shape(f"image_encoder.blocks.{i}.attn.rel_pos_h") for i in range(depth)]
    spans = [table[0] // 2 + 1 for table in tables]
    with torch.device("meta"):
        encoder = ImageEncoderViT(
            img_size=grid * PATCH,
            embed_dim=dim,
            depth=depth,
            num_heads=dim // tables[0][1],
            out_chans=weights.shape("image_encoder.neck.0.weight")[0],
            norm_layer=partial(nn.LayerNorm, eps=1e-6),
            use_rel_pos=True,
            window_size=min(spans),
            global_attn_indexes=[i for i, span in enumerate(spans) if span == grid],
        )
        fuse_norms(encoder.neck)
    weights.fill(encoder, "image_encoder.")
    return encoder


def central_slice(table: Tensor, h: int, w: int) -> Tensor:
    """The middle (1, h, w, D) of a position table, which is stretched only if it is too small."""
    size = max(h, table.shape[1]), max(w, table.shape[2])
    if size != table.shape[1:3]:
        table = F.interpolate(table.movedim(3, 1), size, mode="bicubic").movedim(1, 3)
    top, left = (size[0] - h) // 2, (size[1] - w) // 2
    return table[:, top : top + h, left : left + w]


@MODELS.register_module()
class SAMBackbone(nn.Module):
    """The frozen encoder and its adapters.

    Args:
        weights: `vit_b`, `vit_l`, `vit_h`, or a file.
        adapters: Adapter configs by name; None switches one off. A config's `blocks` lists the
            blocks that get the adapter, by default all.
        out_indices: Blocks whose outputs are returned; by default the first global one.
        with_cp: Recompute each block in the backward pass, to save memory.
    """

    def __init__(
        self,
        weights: str = "vit_b",
        adapters: Mapping[str, dict[str, Any] | None] | None = None,
        out_indices: Sequence[int] | None = None,
        with_cp: bool = False,
    ) -> None:
        super().__init__()
        keep_freed_pages()
        self.weights = SAMWeights(weights)
        self.encoder = build_encoder(self.weights).requires_grad_(False)
        self.dim = self.encoder.pos_embed.shape[-1]
        self.embedding_dim = self.encoder.neck[0].out_channels
        blocks = self.encoder.blocks
        first_global = [i for i, block in enumerate(blocks) if not block.window_size][:1]
        self.out_indices = tuple(first_global if out_indices is None else out_indices)
        self.with_cp = with_cp
        self._layers = FrozenLayers(pack=not with_cp)

        self.adapters = nn.ModuleDict()
        self._hooks: dict[tuple[int, str], list[nn.Module]] = {}
        for name, config in (adapters or {}).items():
            if config is not None:
                self.adapters[name] = self._attach(dict(config))

    def _attach(self, config: dict[str, Any]) -> nn.ModuleDict:
        every = range(len(self.encoder.blocks))
        chosen = config.pop("blocks", None)
        kind = MODELS.get(config["type"])
        if kind is None:
            raise UserError(f"{config['type']} is not a registered adapter.")
        if not set(chosen or ()) <= set(every):
            raise UserError(f"{config['type']}: blocks run from 0 to {every[-1]}, not {chosen}.")
        attached = nn.ModuleDict()
        for index in every if chosen is None else sorted(set(chosen)):
            for point in kind.points:
                place = {"point": point} if changes_weights(kind) else {}
                adapter = attached[f"{point}{index}"] = build_part(config, dim=self.dim, **place)
                self._hooks.setdefault((index, point), []).append(adapter)
        return attached

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Normalised RGB (B, 3, H, W) to the `out_indices` maps (B, D, h, w), then the embedding.

        h and w are H / 16 and W / 16, rounded up.
        """
        pixels = F.pad(pixels, (0, -pixels.shape[3] % PATCH, 0, -pixels.shape[2] % PATCH))
        tokens = self.encoder.patch_embed(pixels)
        places = central_slice(self.encoder.pos_embed, *tokens.shape[1:3])
        tokens = (tokens + places).to(tokens.dtype).contiguous()
        outputs = []
        for index in range(len(self.encoder.blocks)):
            if self.with_cp and torch.is_grad_enabled():
                tokens = checkpoint(self._block, index, tokens, use_reentrant=False)
            else:
                tokens = self._block(index, tokens)
            if index in self.out_indices:
                outputs.append(tokens.movedim(3, 1))
        return *outputs, self.encoder.neck(tokens.movedim(3, 1))

    def _block(self, index: int, tokens: Tensor) -> Tensor:
        def hook(point: str, value: Tensor, source: Tensor) -> Tensor:
            for adapter in self._hooks.get((index, point), ()):
                value = adapter(value, source)
            return value

        def linear(point: str, layer: nn.Linear, x: Tensor) -> Tensor:
            return self._layers(layer, x, self._hooks.get((index, point), ()), self.training)

        block = self.encoder.blocks[index]
        attention, mlp = block.attn, block.mlp
        tokens = entered = hook("input", tokens, tokens)

        normed = block.norm1(tokens)
        qkv = linear("qkv", attention.qkv, normed)
        geometry = attention.num_heads, attention.rel_pos_h, attention.rel_pos_w
        if block.window_size:
            mixed = window_attention(qkv, attention.qkv.bias, *geometry)
        else:
            mixed = grid_attention(qkv, *geometry)
        tokens = tokens + hook("attention", linear("proj", attention.proj, mixed), normed)

        normed = block.norm2(tokens)
        hidden = mlp.act(linear("lin1", mlp.lin1, normed))
        tokens = tokens + hook("mlp", linear("lin2", mlp.lin2, hidden), normed)
        return hook("output", tokens, entered)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *args: Any) -> None:
        self._layers.clear()
        super()._load_from_state_dict(state_dict, prefix, *args)
