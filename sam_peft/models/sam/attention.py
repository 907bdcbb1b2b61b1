"""SAM's attention with relative positions, on a grid of any size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sam_peft.models.sam.products import PreparedLinear, is_recording

# Attention weights made at once on a CPU: few enough to stay in its cache.
_CHUNK = 1 << 20
_LARGE_GRID = 1024  # tokens


def _offset_table(table: Tensor, size: int) -> Tensor:
    """(size, size, d): the entry for each query and key position, at the trained pixel scale."""
    reach = len(table) // 2
    steps = torch.arange(size, device=table.device)
    return table[(steps[:, None] - steps).clamp(-reach, reach) + reach]


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """softmax(query key^T) value, for (groups, tokens, channels)."""
    if query.device.type == "cuda" or torch.compiler.is_compiling():
        return F.scaled_dot_product_attention(query[None], key[None], value[None], scale=1.0)[0]
    # PyTorch's fused CPU kernel needs values as wide as the keys, and is slower than this.
    tokens = query.shape[1]
    rows = max(1, min(tokens, _CHUNK // tokens))
    groups = max(1, _CHUNK // (rows * tokens))
    parts = zip(*(x.split(groups) for x in (query, key, value)), strict=True)
    return _join([_attend_in_rows(q, k, v, rows) for q, k, v in parts], 0)


def _attend_in_rows(query: Tensor, key: Tensor, value: Tensor, rows: int) -> Tensor:
    parts = query.split(rows, 1)
    if len(parts) == 1 or torch.is_grad_enabled() or is_recording():
        return _join([(part @ key.mT).softmax(-1) @ value for part in parts], 1)
    # One head's keys and values meet many parts, so it pays to prepare them as weights.
    logits, mix = (PreparedLinear(x, None, query.dtype) for x in (key[0], value[0].T))
    return torch.cat([mix(logits(part).softmax(-1)) for part in parts], 1)


def _attend_with_bias(*tensors: Tensor) -> Tensor:
    """One head's query, key and value (tokens, d), row terms (tokens, h) and column terms."""
    query, key, value, rows, columns = (x[None, None] for x in tensors)
    parts = (x.split(max(1, 4 * _CHUNK // key.shape[2]), 2) for x in (query, rows, columns))
    mixed = [
        F.scaled_dot_product_attention(
            part, key, value, (y[..., None] + x[..., None, :]).flatten(3)
        )
        for part, y, x in zip(*parts, strict=True)
    ]
    return torch.cat(mixed, 2)


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def grid_attention(qkv: Tensor, heads: int, rel_pos_h: Tensor, rel_pos_w: Tensor) -> Tensor:
    """Attention among all tokens of each grid: (B, h, w, 3 D) to (B, h, w, D).

    SAM adds a row term and a column term to each logit. Appending those terms to the query, and
    the key's one-hot row and column to the key, makes the one matrix product add them, so that no
    tokens-by-tokens bias is built. Only on a large grid in a CPU's float32 is the bias cheaper.
    """
    batch, h, w, _ = qkv.shape
    query, key, value = qkv.unflatten(-1, (3, heads, -1)).permute(3, 0, 4, 1, 2, 5).unbind()
    query = query.contiguous()
    rows = torch.einsum("bnhwd,hkd->bnhwk", query, _offset_table(rel_pos_h, h).to(qkv.dtype))
    columns = torch.einsum("bnhwd,wkd->bnhwk", query, _offset_table(rel_pos_w, w).to(qkv.dtype))
    flat = batch * heads, h * w, -1
    plain = qkv.is_cpu and not (qkv.requires_grad or is_recording())
    if plain and qkv.dtype == torch.float32 and h * w > _LARGE_GRID:
        terms = (x.reshape(flat) for x in (query, key, value, rows, columns))
        mixed = torch.cat(list(map(_attend_with_bias, *terms)))
    else:
        spare = -(h + w) % 8  # fused kernels want a multiple of 8 channels
        eye = torch.eye(h + w, h + w + spare, dtype=qkv.dtype, device=qkv.device)
        places = (eye[:h, None] + eye[None, h:]).expand(batch, heads, -1, -1, -1)
        scaled = query * query.shape[-1] ** -0.5
        query = torch.cat([scaled, rows, columns, query.new_zeros(batch, heads, h, w, spare)], -1)
        mixed = _attend(*(x.reshape(flat) for x in (query, torch.cat([key, places], -1), value)))
    return mixed.view(batch, heads, h, w, -1).permute(0, 2, 3, 1, 4).flatten(3)


def window_attention(
    qkv: Tensor, padding: Tensor, heads: int, rel_pos_h: Tensor, rel_pos_w: Tensor
) -> Tensor:
    """`grid_attention` within SAM's windows. `padding` (3 D) is the projection of a zero token."""
    window = len(rel_pos_h) // 2 + 1
    batch, h, w, channels = qkv.shape
    down, across = -(-h // window), -(-w // window)
    if h % window or w % window:
        padded = padding.to(qkv.dtype).repeat(batch, down * window, across * window, 1)
        padded[:, :h, :w] = qkv
        qkv = padded
    windows = qkv.view(batch, down, window, across, window, channels).transpose(2, 3)
    mixed = grid_attention(windows.flatten(0, 2), heads, rel_pos_h, rel_pos_w)
    mixed = mixed.reshape(batch, down, across, window, window, -1).transpose(2, 3)
    return mixed.reshape(batch, down * window, across * window, -1)[:, :h, :w]
