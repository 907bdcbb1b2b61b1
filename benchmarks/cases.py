"""One measurement in Python, in a process of its own: `cases.py NAME ARGUMENT...`."""

import json
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from measure import ENCODER_FLOPS, Timing, best_of, product_rate, share_of_rate

from sam_peft.formats.images import find_images, read_image
from sam_peft.models.sam.precision import INTEGERS, autocast
from sam_peft.models.sam.weights import SAMWeights
from sam_peft.models.sam.workers import side_by_side

CPU = torch.device("cpu")
_STEPS, _TILES = 4, 16


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def _precision(asked: str = "auto") -> str:
    """The floating-point type that goes with `asked`, and so is open to the peers too."""
    with autocast(CPU, asked):
        return "bfloat16" if torch.is_autocast_enabled("cpu") else "float32"


def stock_sam():
    from segment_anything import sam_model_registry

    sam = sam_model_registry["vit_b"]().eval()
    sam.load_state_dict(SAMWeights("vit_b").tensors)
    return sam


def _encoder(who: str, lora: bool = False, checkpointing: bool = False):
    """A function from pixels to the embedding."""
    if who == "segment-anything":
        return stock_sam().image_encoder
    if who == "transformers":
        from peft import LoraConfig, get_peft_model
        from transformers import SamModel

        encoder = SamModel.from_pretrained("facebook/sam-vit-base").vision_encoder
        if lora:
            encoder = get_peft_model(encoder, LoraConfig(r=8, target_modules=["qkv"])).train()
        return lambda pixels: encoder(pixels)[0]
    import sam_peft.plugin  # noqa: F401
    from sam_peft.models.sam.encoder import SAMBackbone

    adapters = {"lora": {"type": "LoRA"}} if lora else {}
    backbone = SAMBackbone(adapters=adapters, with_cp=checkpointing)
    return lambda pixels: backbone(pixels)[-1]


def rate(precision: str) -> Timing:
    return Timing(0, note=f"{product_rate(_precision(precision)) / 1e9:.0f} GFLOP/s")


def automatic_masks(image: str) -> Timing:
    from segment_anything import SamAutomaticMaskGenerator

    generator, pixels = SamAutomaticMaskGenerator(stock_sam()), read_image(image)
    return Timing(best_of(1, lambda: generator.generate(pixels)))


@torch.no_grad()
def forward(who: str, precision: str) -> Timing:
    encode, pixels = _encoder(who), torch.randn(1, 3, 1024, 1024)
    with autocast(CPU, _precision(precision)):
        seconds = best_of(2, lambda: encode(pixels))
    return Timing(seconds, share=ENCODER_FLOPS / seconds / product_rate(_precision(precision)))


def backward(who: str, precision: str, mode: str) -> Timing:
    encode = _encoder(who, mode != "all weights", mode == "LoRA, checkpointing")

    def step() -> None:
        with autocast(CPU, _precision(precision)):
            embedding = encode(torch.randn(1, 3, 1024, 1024))
        embedding.float().square().mean().backward()

    return Timing(best_of(1, step))


def _runner(config: str, data: str, precision: str):
    from sam_peft.engine.configs import Options, load_config
    from sam_peft.engine.runner import build_runner

    changes = {"quiet": True, "model.precision": precision}
    options = Options(_scratch().name, data, cfg_options=changes)
    runner = build_runner(load_config(config, options))
    runner.model.prepare(runner.train_dataloader.dataset)
    return runner


def _stepping(config: str, data: str, precision: str) -> Callable[[], object]:
    """Four training steps, data loading included."""
    runner = _runner(config, data, precision)
    optimiser = runner.build_optim_wrapper(runner.optim_wrapper)
    batches = iter(runner.train_dataloader)

    def steps(count: int = _STEPS) -> None:
        for batch in islice(batches, count):
            runner.model.train_step(batch, optimiser)

    steps(24)  # until then the heap grows, and page faults add a quarter to a step
    return steps


def _encoding(config: str, data: str, precision: str) -> Callable[[], object]:
    """An image of 4 x 4 tiles through the encoder and the foreground head."""
    model = _runner(config, data, precision).model.eval()
    image = np.random.default_rng(0).integers(255, size=(848, 848, 3), dtype=np.uint8)

    @torch.no_grad()
    def encode() -> None:
        with model.autocast():
            model.tiling.blend(image, model.encode_tiles)

    encode()
    return encode


def each(kind: str, data: str, precision: str, config: str, other: str | None = None) -> Timing:
    """A training `step` or a `tile`. An `other` config takes turns with it, as speed drifts."""
    prepare, count = {"step": (_stepping, _STEPS), "tile": (_encoding, _TILES)}[kind]
    works = [prepare(name, data, precision) for name in (config, other) if name]
    times = np.array([[best_of(1, work) for work in works] for _ in range(8)])
    seconds, ratio = np.median(times[:, 0]), np.median(times[:, 0] / times[:, -1])
    with autocast(CPU, precision):
        integers = kind == "tile" and INTEGERS.get()  # no one rate is then the limit
    share = None if integers else share_of_rate(works[0], seconds, _precision(precision))
    note = f"{ratio - 1:.0%} more than `{other}`" if other else ""
    return Timing(seconds / count, share=share, note=note)


def call(adapter: str, images: str, most: str = "4") -> Timing:
    """`model(image)`, for each image."""
    import sam_peft

    model, paths = sam_peft.load(adapter), [path for path, _ in find_images([images])][: int(most)]
    model(np.zeros((64, 64, 3), np.uint8))
    counts: list[int] = []
    seconds = best_of(1, lambda: counts.extend(model(path).count for path in paths))
    return Timing(seconds / len(paths), note=f"{sum(counts)} found in {len(paths)}")


def after_the_encoder(adapter: str, folder: str) -> Timing:
    """All of `predict_images`, less the backbone alone on the same tiles, timed in turns."""
    import sam_peft
    from sam_peft.prediction.batch import predict_images

    model, paths = sam_peft.load(adapter), [path for path, _ in find_images([folder])]
    module, images, counts = model.module, [], []
    with module.backbone.register_forward_pre_hook(lambda _, inputs: images[-1].extend(inputs)):
        for path in paths:
            images.append([])
            counts.append(model(path).count)

    @torch.no_grad()
    def encoder() -> None:
        with module.autocast():
            for batches in images:
                list(side_by_side(module.backbone, batches, module.tiling.workers))

    def both(turn: int) -> tuple[float, float]:
        whole = best_of(1, lambda: predict_images(model, paths, Path(_scratch().name, str(turn))))
        rest = whole - best_of(1, encoder)
        return rest / len(paths), rest / whole

    seconds, share = np.median([both(turn) for turn in range(5)], 0)
    return Timing(seconds, note=f"{share:.1%} of the whole; {counts[0]} objects each")


def scoring(data: str) -> Timing:
    """All metrics and the report, for labels scored against themselves."""
    from sam_peft.evaluation.scoring import score_results
    from sam_peft.formats.folders import read_data
    from sam_peft.inference.result import Result

    read, blank = read_data(data), np.zeros((64, 64), np.uint8)
    records = read.splits["train"]
    pairs = [(one, Result(read.legend, one.shape, one.instances, blank)) for one in records]
    out = Path(_scratch().name)
    return Timing(best_of(1, lambda: score_results(pairs, read.legend, out, title="Score")))


if __name__ == "__main__":
    print(json.dumps(asdict(globals()[sys.argv[1]](*sys.argv[2:]))))
