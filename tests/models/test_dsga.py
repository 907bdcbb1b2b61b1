"""DSGA and LoRA against their equations, written out densely."""

import math

import pytest
import torch
import torch.nn.functional as F

from sam_peft.models.adapters import dsga
from sam_peft.models.adapters.lora import LoRA


def dense(adapter, x):
    batch, h, w, _ = x.shape
    z = F.gelu(adapter.down(x.flatten(1, 2)))
    unit = z / z.norm(dim=-1, keepdim=True)
    similarity = torch.tanh(unit @ unit.mT / math.sqrt(z.shape[-1]))
    k = min(8, max(1, math.floor(adapter.theta_k.sigmoid().item() * 7 + 1)))
    weights = adapter.rank_logits.softmax(0)
    adjacency = torch.eye(h * w, dtype=x.dtype).repeat(batch, 1, 1)
    for b in range(batch):
        for i in range(h * w):
            order = [j for j in similarity[b, i].argsort(descending=True).tolist() if j != i]
            for rank, j in enumerate(order[:k]):
                adjacency[b, i, j] = weights[rank]
    z = adapter.fuse(adjacency / adjacency.sum(-1, keepdim=True) @ z).mT.unflatten(2, (h, w))
    padded = F.pad(z, (1, 1, 1, 1), mode="reflect")
    share, gate = adapter.w_p.sigmoid(), 0.5 * adapter.w_n.sigmoid()
    pooled = share * F.max_pool2d(padded, 3, 1) + (1 - share) * F.avg_pool2d(padded, 3, 1)
    return x + adapter.up(((1 - gate) * z + gate * pooled).permute(0, 2, 3, 1))


@pytest.mark.parametrize("theta, h, w", [(math.log(4), 5, 6), (-4, 3, 4), (0.3, 4, 4), (3, 2, 2)])
def test_values_and_gradients_equal_the_dense_equations(theta, h, w, monkeypatch):
    monkeypatch.setattr(dsga, "_ROWS", 7)
    torch.manual_seed(0)
    adapter = dsga.DSGA(32, dropout=0, zero_init=False).double()
    for parameter, value in (adapter.theta_k, theta), (adapter.w_p, 0.7), (adapter.w_n, -0.4):
        parameter.data.fill_(value)
    x = torch.randn(2, h, w, 32, dtype=torch.float64, requires_grad=True)
    ours, theirs = adapter(x, x), dense(adapter, x)
    torch.testing.assert_close(ours, theirs)
    with torch.no_grad():
        torch.testing.assert_close(adapter(x, x), theirs)
    inputs = [x, *(p for p in adapter.parameters() if p is not adapter.theta_k)]
    direction = torch.randn_like(ours)
    *gradients, to_theta = torch.autograd.grad(ours, [*inputs, adapter.theta_k], direction)
    torch.testing.assert_close(gradients, list(torch.autograd.grad(theirs, inputs, direction)))
    assert to_theta != 0


def test_initial_rank_weights():
    # sigmoid(log 4) = 0.8, so k = floor(0.8 * 7 + 1) = 6.
    expected = torch.tensor([1 - (r / 7) ** 2 for r in range(8)]).softmax(0)
    expected[6:] = 0
    torch.testing.assert_close(dsga.DSGA(32).rank_weights(), expected)


def test_lora_changes_query_and_value_but_not_key():
    torch.manual_seed(0)
    lora = LoRA(16, rank=2, alpha=6)
    lora.up_query.data.normal_(), lora.up_value.data.normal_()
    x, qkv = torch.randn(2, 3, 4, 16), torch.randn(2, 3, 4, 48)
    query, key, value = (lora(qkv, x) - qkv).chunk(3, -1)
    torch.testing.assert_close(query, 3 * x @ (lora.up_query @ lora.down.weight[:2]).T)
    torch.testing.assert_close(value, 3 * x @ (lora.up_value @ lora.down.weight[2:]).T)
    assert not key.any()
