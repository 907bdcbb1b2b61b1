"""Running a network on a GPU as a recorded CUDA graph, forward and backward.

On crops and windows, a GPU ends each operation sooner than Python can ask for the next. A graph
asks for all of them at once. It repeats the recorded operations on the recorded memory, so it is
used only for code that is known to allow that, and is dropped when a module changes.
"""

import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from operator import is_
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Work = Callable[..., Sequence[Tensor]]

_KNOWN_CODE = "torch.", "segment_anything.", "sam_peft."
_MOST_VALUES = 1 << 23  # of the inputs; more keep the GPU busy without a graph
_MOST_GRAPHS = 32  # of one module, which bounds their memory
_ALLOWED = ContextVar("_ALLOWED", default=False)
_LOCK = threading.RLock()  # calls share a graph's inputs and outputs


@dataclass
class _Graphs:
    """The graphs of one module, and what it was like when they were recorded."""

    attributes: list[object]
    settings: list[object]
    by_shape: dict[Hashable, "_Graph"] = field(default_factory=dict)


_RECORDED: weakref.WeakKeyDictionary[nn.Module, _Graphs] = weakref.WeakKeyDictionary()


@contextmanager
def allow_graphs(allowed: bool) -> Iterator[None]:
    """Outside this, `replayed` is a plain call. Only a GPU has graphs."""
    outer = _ALLOWED.set(allowed)
    try:
        yield
    finally:
        _ALLOWED.reset(outer)


def replayed(module: nn.Module, work: Work, *inputs: Any, multiple: int = 1) -> Sequence[Tensor]:
    """`work(*inputs)`, which uses only `module`, as a graph where that is safe and pays.

    Inputs (or None) and outputs have one row for each item, and rows must not affect each other:
    they are padded to a `multiple`, so that a few graphs serve every count.
    """
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or not _ALLOWED.get():
        return work(*inputs)
    given = [one for one in inputs if one is not None]
    count = len(given[0])
    rows = -(-count // multiple) * multiple
    if not 0 < rows * sum(x.shape[1:].numel() for x in given) <= _MOST_VALUES:
        return work(*inputs)
    with _LOCK:
        graphs = _graphs_of(module, given[0].device.type)
        shapes = rows, *(x is None or (x.shape[1:], x.dtype, x.requires_grad) for x in inputs)
        if graphs is None or (shapes not in graphs and len(graphs) == _MOST_GRAPHS):
            return work(*inputs)
        padding = [(0,) * (2 * x.dim() - 1) + (rows - count,) for x in given]
        padded = list(map(F.pad, given, padding))
        if shapes not in graphs:
            other = next(iter(graphs.values()), None)
            graphs[shapes] = _Graph(_Call(module, work, inputs), padded, other)
        graph = graphs[shapes]
        if graph.awaits_backward():  # another replay would overwrite what that needs
            return work(*inputs)
        return [output[:count] for output in _Replay.apply(graph, *padded, *graph.parameters)]


def _graphs_of(module: nn.Module, device: str) -> dict[Hashable, "_Graph"] | None:
    """Those that still hold, or None if Python must run: for hooks, checkpoints or other code."""
    parts, attributes = [module], list[object]()
    settings: list[object] = [torch.is_grad_enabled()]
    settings += torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    every = nn.modules.module
    if every._global_forward_hooks or every._global_forward_pre_hooks:
        return None
    for part in parts:  # this runs at every call, and `module.modules()` is several times slower
        own = vars(part)
        hooked = part._forward_hooks or part._forward_pre_hooks or part._backward_hooks
        foreign = "forward" in own or not type(part).__module__.startswith(_KNOWN_CODE)
        if hooked or part._backward_pre_hooks or foreign or own.get("with_cp"):
            return None
        parts += [child for child in part._modules.values() if child is not None]
        attributes += own.values()
        for tensor in *part._parameters.values(), *part._buffers.values():
            if tensor is not None:
                settings += id(tensor), tensor.data_ptr(), tensor.requires_grad
    kept = _RECORDED.get(module)
    if not (kept and kept.settings == settings and _identical(kept.attributes, attributes)):
        kept = _RECORDED[module] = _Graphs(attributes, settings)
    return kept.by_shape


def _identical(a: list[object], b: list[object]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


class _Call(nn.Module):
    """`work` on those of its inputs that are not None, as a module that owns the parameters."""

    def __init__(self, module: nn.Module, work: Work, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.module, self.work = module, partial(work)  # as a module, it would be a second child
        self.absent = [one is None for one in inputs]

    def forward(self, *tensors: Tensor) -> Sequence[Tensor]:
        given = iter(tensors)
        return self.work(*(None if absent else next(given) for absent in self.absent))


class _Graph:
    """One recorded call and, if it takes gradients, its backward pass."""

    forward: "_Recording"

    def __init__(self, call: _Call, inputs: Sequence[Tensor], other: "_Graph | None") -> None:
        device, learns = inputs[0].device, torch.is_grad_enabled()
        trained = {name: p for name, p in call.named_parameters() if p.requires_grad and learns}
        # New leaves on the same memory: the parameters' own are tied to the main stream.
        twins = {name: one.detach().requires_grad_() for name, one in trained.items()}
        self.inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        self.parameters = list(trained.values())
        self.leaves = leaves = [*self.inputs, *twins.values()]
        precision = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        made: list[Tensor] = []
        self.incoming = incoming = list[Tensor]()
        self.reached = reached = list[int]()

        def forward() -> list[Tensor]:
            # Autocast's cached weights would be recorded as constants.
            with torch.autocast(device.type, *precision, cache_enabled=False):
                made[:] = torch.func.functional_call(call, twins, tuple(leaves[: len(inputs)]))
            return [output.detach() for output in made]

        def backward() -> list[Tensor]:
            incoming[:] = incoming or map(torch.zeros_like, made)
            pairs = [pair for pair in zip(made, incoming, strict=True) if pair[0].requires_grad]
            outputs, weights = zip(*pairs, strict=True)
            wanted = [i for i, leaf in enumerate(leaves) if leaf.requires_grad]
            with torch.autocast(device.type, enabled=False):
                found = torch.autograd.grad(
                    outputs, [leaves[i] for i in wanted], weights, allow_unused=True
                )
            reached[:] = [i for i, one in zip(wanted, found, strict=True) if one is not None]
            return [torch.cat([one.flatten() for one in found if one is not None])]

        def passes() -> list[Callable[[], list[Tensor]]]:
            forward()
            return [forward, backward] if any(x.requires_grad for x in made) else [forward]

        # Graphs that keep nothing for a backward pass can work in the same memory.
        shared = other.forward if other and not learns else None
        self.forward, *rest = _record(passes, device, shared)
        self.backward = rest[0] if rest else None
        self.waiting: Callable[[], object] = lambda: None

    def awaits_backward(self) -> bool:
        return self.waiting() is not None


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    outputs: list[Tensor]

    def __call__(self) -> list[Tensor]:
        self.graph.replay()
        return [output.clone() for output in self.outputs]


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep a recording safe from the freeing of other graphs, now and later."""
    collects = gc.isenabled()
    gc.disable()
    # Any freed graph takes its stream's cuBLAS workspace with it, so each pool needs its own.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if collects:
            gc.enable()


def _record(
    plan: Callable[[], list[Callable[[], list[Tensor]]]],
    device: torch.device,
    shared: _Recording | None,
) -> list[_Recording]:
    """Record each of the passes that `plan` names, in one pool of memory."""
    stream, recordings = _recording_stream(device), []
    pool = shared.graph.pool() if shared else torch.cuda.graph_pool_handle()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.random.fork_rng([device]), torch.cuda.device(device), torch.cuda.stream(stream):
        passes = plan()
        for one in passes[1:]:  # libraries set themselves up at a first call, not to be recorded
            one()
        with _undisturbed():
            for one in passes:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    recordings.append(_Recording(graph, one()))
    torch.cuda.current_stream(device).wait_stream(stream)
    return recordings


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: _Graph, *leaves: Tensor) -> tuple[Tensor, ...]:
        for kept, given in zip(graph.inputs, leaves, strict=False):
            kept.copy_(given)
        outputs = graph.forward()
        if graph.backward is None:
            context.mark_non_differentiable(*outputs)
        else:
            context.graph, graph.waiting = graph, weakref.ref(context)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        graph = context.graph
        if graph.waiting() is not context or torch.is_grad_enabled():
            raise RuntimeError("A CUDA graph has one backward pass. Set model.cuda_graphs=False.")
        for kept, given in zip(graph.incoming, incoming, strict=True):
            kept.copy_(given)
        (flat,) = graph.backward()
        graph.waiting = lambda: None
        shapes = [graph.leaves[index].shape for index in graph.reached]
        gradients: list[Tensor | None] = [None] * len(graph.leaves)
        parts = flat.split([shape.numel() for shape in shapes])
        for index, part, shape in zip(graph.reached, parts, shapes, strict=True):
            gradients[index] = part.view(shape)
        return None, *gradients
