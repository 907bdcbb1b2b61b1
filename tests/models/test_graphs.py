"""Replayed passes against plain ones. Without a GPU, a recording runs its pass again."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from sam_peft.models.sam import graphs
from sam_peft.models.sam.graphs import allow_graphs, replayed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _record_by_running(plan, device, shared):
    learns = torch.is_grad_enabled()

    def recording(one):
        kept = one()

        def replay():
            with torch.set_grad_enabled(learns):
                for old, new in zip(kept, one(), strict=True):
                    old.data.copy_(new)
            return [output.clone() for output in kept]

        return replay

    return [recording(one) for one in plan()]


@pytest.fixture
def recorded(monkeypatch):
    """A list that grows with each graph."""
    made, record = [], graphs._record if DEVICE == "cuda" else _record_by_running
    monkeypatch.setattr(graphs, "_record", lambda *given: made.append(0) or record(*given))
    with allow_graphs(True):
        yield made


@pytest.fixture
def network():
    torch.manual_seed(0)
    parts = {"used": nn.Linear(3, 4), "idle": nn.Linear(3, 4), "bend": nn.LeakyReLU(0.1)}
    return nn.ModuleDict(parts).to(DEVICE)


def work_of(network):
    def work(x, extra):
        y = network.bend(network.used(x if extra is None else x * extra))
        return y, y.square().sum(1), 2 * x.detach()

    return work


def call(network, x, extra=None):
    return replayed(network, work_of(network), x, extra, multiple=4)


def rows(count):
    return torch.randn(count, 3, device=DEVICE)


@torch.no_grad()
def test_few_graphs_serve_every_count_and_outputs_outlast_later_calls(network, recorded):
    inputs = [(rows(n), rows(n) if extra else None) for extra in (0, 1) for n in (1, 4, 7, 3, 5)]
    outputs = [call(network, *pair) for pair in inputs]
    assert len(recorded) == 4
    for pair, made in zip(inputs, outputs, strict=True):
        torch.testing.assert_close(made, work_of(network)(*pair))


@pytest.mark.parametrize("calls", [1, 3])
def test_training_with_accumulated_gradients_equals_plain_training(network, recorded, calls):
    def train(own, run):
        torch.manual_seed(1)
        optimiser, gradients = torch.optim.SGD(own.parameters(), 0.02), []
        for step in range(6):
            inputs = [rows(3).requires_grad_() for _ in range(calls)]
            sum(y.sum() + z.mean() for y, z, _ in map(run, inputs)).backward()
            gradients += [x.grad for x in inputs]
            if step % 2:
                optimiser.step()
                optimiser.zero_grad(set_to_none=step > 2)
        return gradients, own.state_dict(), own.idle.weight.grad

    plain = deepcopy(network)
    ours = train(network, lambda x: call(network, x))
    torch.testing.assert_close(ours, train(plain, lambda x: work_of(plain)(x, None)))
    assert len(recorded) == 1


def test_a_second_backward_pass_is_refused(network, recorded):
    loss = call(network, rows(2))[1].sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="cuda_graphs=False"):
        loss.backward()


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


CHANGES = {
    "a setting": (lambda network: setattr(network.bend, "negative_slope", 0.5), 2),
    "a tensor": (lambda network: setattr(network.used.bias, "data", network.used.bias + 1), 2),
    "a value": (lambda network: network.used.bias.add_(1), 1),
    "a part": (lambda network: setattr(network, "bend", nn.Tanh()), 2),
    "a hook": (lambda network: network.bend.register_forward_hook(lambda *given: -given[2]), 1),
    "a method": (lambda network: setattr(network.bend, "forward", torch.sin), 1),
}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_changed_module_is_not_replayed_as_it_was(network, recorded, name):
    (change, count), x = CHANGES[name], rows(4)
    before = call(network, x)
    change(network)
    torch.testing.assert_close(call(network, x), work_of(network)(x, None))
    assert not torch.allclose(call(network, x)[0], before[0])
    assert len(recorded) == count


@torch.no_grad()
def test_a_user_s_module_runs_at_every_call(network, recorded):
    network.bend = Counting()
    for _ in range(3):
        call(network, rows(4))
    assert (network.bend.calls, len(recorded)) == (3, 0)


@torch.no_grad()
def test_large_inputs_and_endless_shapes_get_no_graphs(network, recorded, monkeypatch):
    monkeypatch.setattr(graphs, "_MOST_VALUES", 60)
    call(network, rows(21))
    assert not recorded
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 2)
    assert [len(call(network, rows(n))[0]) for n in (4, 8, 12, 16)] == [4, 8, 12, 16]
    assert len(recorded) == 2


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_dropout_follows_the_seed_also_in_the_step_that_records(recorded):
    dropout, x, drawn = nn.Dropout(), torch.ones(4, 64, device=DEVICE), []
    for seed in 0, 1, 0:
        torch.manual_seed(seed)
        drawn += replayed(dropout, lambda x: [dropout(x)], x)
    assert torch.equal(drawn[0], drawn[2]) and not torch.equal(drawn[0], drawn[1])
    assert len(recorded) == 1


@pytest.mark.parametrize("config", ["dsga_lora", "methods/bdl", "methods/vpt_d", "methods/ba"])
def test_a_model_s_gradients_are_those_without_graphs(config, tiny_sam, discs, tmp_path, recorded):
    from sam_peft.engine.configs import Options, load_config
    from sam_peft.engine.runner import build_runner

    changes = {"model.precision": "float32", "quiet": True}
    options = Options(tmp_path, discs, weights=tiny_sam, cfg_options=changes)
    runner = build_runner(load_config(config, options))
    model, batch = runner.model.eval(), next(iter(runner.train_dataloader))
    model.prepare(runner.train_dataloader.dataset)
    data = model.data_preprocessor(batch, True)
    pixels = model.data_preprocessor.normalise(torch.stack(data["inputs"]))

    def gradients(allowed):
        torch.manual_seed(0)
        model.zero_grad()
        with allow_graphs(allowed), torch.backends.cudnn.flags(True, allow_tf32=False):
            sum(model.loss(pixels, data["data_samples"]).values()).backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    torch.testing.assert_close(gradients(True), gradients(False), rtol=1e-2, atol=1e-3)
    assert recorded
