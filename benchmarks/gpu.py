"""Time the encoder, its peers, training and predicting on a GPU, and print a Markdown table.

DATA holds `panicles` and `seeds`, each with `train` and `test`. The peers need
`pip install transformers`. The base weights are random, so that nothing is downloaded: that
changes no operation of a network, and seeds are plain enough to be learnt on them.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch
from measure import ENCODER_FLOPS, best_of, command
from safetensors.torch import save_file
from segment_anything import sam_model_registry

import sam_peft
import sam_peft.plugin
from sam_peft.formats.images import find_images, read_image
from sam_peft.models.sam.encoder import SAMBackbone
from sam_peft.models.sam.precision import autocast
from sam_peft.models.sam.weights import meta_name

Rows = Iterator[tuple[str, float, str]]
_BATCH, _COPIES, _PROCESSES = 8, 400, 8


def each(work: Callable[[], object], times: int = 20) -> float:
    """The median seconds of a call, once the first have set things up."""

    def whole() -> None:
        work()
        torch.cuda.synchronize()

    return float(np.median([best_of(1, whole) for _ in range(3 + times)][3:]))


@cache
def stock() -> torch.nn.Module:
    torch.manual_seed(0)
    sam = sam_model_registry["vit_b"]().eval()
    for name, parameter in sam.image_encoder.named_parameters():
        if "pos" in name:  # these start at zero, which a GPU multiplies faster
            torch.nn.init.normal_(parameter, std=0.02)
    return sam


@cache
def weights() -> Path:
    WORK.mkdir(parents=True, exist_ok=True)
    save_file(stock().state_dict(), WORK / "random.safetensors")
    return WORK / "random.safetensors"


@torch.no_grad()
def encoder() -> Rows:
    from transformers import SamVisionConfig, SamVisionModel

    square = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    rate = 2 * 8192**3 / each(lambda: square @ square)
    ours = SAMBackbone(str(weights())).cuda().eval()
    peer = SamVisionModel(SamVisionConfig()).eval()
    peer.load_state_dict(
        {name: ours.weights.tensors[meta_name(name)] for name in peer.state_dict()}
    )
    pixels = torch.randn(_BATCH, 3, 1024, 1024, device="cuda")
    exact = stock().image_encoder.cuda()(pixels[:1])

    def row(name: str, encode: Callable[[], torch.Tensor]) -> tuple[str, float, str]:
        seconds, error = each(encode) / _BATCH, (encode()[:1] - exact).norm() / exact.norm()
        share = f"{ENCODER_FLOPS / seconds / rate:.0%} of {rate / 1e12:.0f} TFLOP/s"
        return f"encoder, 1024 px: {name}", seconds, f"{share}; {error:.1%} from float32"

    halved = pixels.bfloat16()
    original, peer = stock().image_encoder.bfloat16(), peer.to(halved)
    yield row("segment-anything", lambda: original(halved))
    yield row("transformers", lambda: peer(halved)[0])
    with autocast(pixels.device, "auto"):
        yield row("ours", lambda: ours(pixels)[-1])
        ours.compile()
        yield row("ours, compiled", lambda: ours(pixels)[-1])


def train(name: str, graphs: bool = False) -> float:
    options = "--work-dir", WORK / name, "--overwrite", "--weights", weights()
    settings = "--cfg-options", f"model.cuda_graphs={graphs}"
    return command("-m", "sam_peft", "train", DATA / name / "train", *options, *settings).seconds


def training() -> Rows:
    yield "`sam-peft train`, panicles", train("panicles"), ""
    yield "`sam-peft train`, panicles, with graphs", train("panicles", True), ""


def predicting() -> Rows:
    if not (WORK / "seeds" / "adapter.safetensors").exists():
        yield "`sam-peft train`, seeds", train("seeds"), ""
    model = sam_peft.load(WORK / "seeds")
    scan = read_image(find_images([DATA / "seeds" / "test"])[0][0])
    cut, large = scan[:900, :900].copy(), np.tile(scan, (4, 4, 1))
    yield "`model(image)`, 900 px", each(lambda: model(cut)), f"{model(cut).count} found"
    yield "`model(image)`, 22.5 MP", each(lambda: model(large), 1), f"{model(large).count} found"

    (WORK / "cuts").mkdir(exist_ok=True)
    for index in range(_COPIES):
        cv2.imwrite(str(WORK / "cuts" / f"{index}.jpg"), cut[..., ::-1])
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", _PROCESSES
    for name, launcher in ("one process", ()), (f"{_PROCESSES} processes", torchrun):
        out = WORK / "found" / str(len(list(WORK.glob("found/*"))))
        predict = "-m", "sam_peft", "predict", WORK / "seeds", WORK / "cuts", "--out", out
        seconds = command(*launcher, *predict).seconds
        yield f"`sam-peft predict`, each of {_COPIES}, {name}", seconds / _COPIES, ""
    model.module.cuda_graphs = True
    yield "`model(image)`, 900 px, with graphs", each(lambda: model(cut)), ""


GROUPS = {group.__name__: group for group in (training, predicting, encoder)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/gpu"))
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    given = parser.parse_args()
    DATA, WORK = given.data, given.work_dir
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| work | seconds | a second | |\n|---|---|---|---|")
    for group in given.only:
        for title, seconds, note in GROUPS[group]():
            print(f"| {title} | {seconds:.3g} | {1 / seconds:.3g} | {note} |", flush=True)
