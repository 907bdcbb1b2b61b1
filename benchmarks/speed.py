"""Time every feature and the peers in one run, on the CPU, and print a Markdown table.

DATA holds `panicles`, `seeds`, `lungs` and `aerial`, each with `train` and `test`. The peers need
`pip install transformers peft`.
"""

import argparse
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from measure import Timing, command

from sam_peft.formats.coco import write_coco
from sam_peft.formats.folders import read_data
from sam_peft.formats.images import find_images, read_image
from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Record

HERE = Path(__file__).parent
Rows = Iterator[tuple[str, Timing]]
# A peer at its best: the faster precision, and an allocator that keeps its pages.
TUNED = {"MALLOC_MMAP_THRESHOLD_": str(4 << 30), "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}
# These stand in for processors without AVX-512.
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
VNNI = AVX2 | {"ONEDNN_MAX_CPU_ISA": "AVX2_VNNI"}


def case(*arguments: object, environment: dict[str, str] | None = None) -> Timing:
    whole = command(HERE / "cases.py", *arguments, environment=environment)
    return replace(Timing(**json.loads(whole.note.splitlines()[-1])), gib=whole.gib)


def sam_peft(*arguments: object) -> Timing:
    return replace(command("-m", "sam_peft", *arguments), note="")


def train(name: str, config: str = "dsga_lora") -> Timing:
    """Regions get five shots, and objects all images."""
    options = ["--work-dir", WORK / f"{name}-{config}", "--config", config, "--seed", SEED]
    options += ["--shots", 5] if name in ("lungs", "aerial") else []
    return sam_peft("train", DATA / name / "train", "--overwrite", *options)


def model(name: str, config: str = "dsga_lora") -> Path:
    """The adapter for a set, trained now unless the work folder has it."""
    path = WORK / f"{name}-{config}" / "adapter.safetensors"
    if not path.exists():
        train(name, config)
    return path


def predict(adapter: Path, images: Path) -> Timing:
    out = WORK / "predictions" / str(len(list(WORK.glob("predictions/*"))))
    timing = sam_peft("predict", adapter, images, "--out", out)
    found = json.loads((out / "annotations.json").read_text())
    return replace(timing, note=f"{len(found['annotations'])} found in {len(found['images'])}")


@cache
def mosaic(down: int, across: int, copies: int = 1, side: int | None = None) -> Path:
    """A labelled folder of one seed scan, cut to `side` or tiled."""
    data, folder = read_data(DATA / "seeds" / "test"), WORK / f"{down}x{across}x{copies}x{side}"
    scan = data.splits["train"][0]
    part = read_image(scan.path)[:side, :side, ::-1]
    (h, w), image = part.shape[:2], np.tile(part, (down, across, 1))
    instances = [
        replace(one, mask=Mask(one.mask.crop, one.mask.x + x, one.mask.y + y, image.shape[:2]))
        for y in range(0, down * h, h)
        for x in range(0, across * w, w)
        for one in scan.instances
        if one.mask.box[2] <= w and one.mask.box[3] <= h
    ]
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"{index}.jpg" for index in range(copies)]
    for name in names:
        cv2.imwrite(str(folder / name), image)
    records = [Record(folder / name, name, image.shape[:2], instances) for name in names]
    write_coco(folder / "annotations.json", data.legend, records)
    return folder


def headline() -> Rows:
    photos = [path for path, _ in find_images([DATA / "panicles" / "test"])]
    stock = case("backward", "segment-anything", "float32", "all weights")
    yield "segment-anything's encoder, forward and backward, 1024 px", stock
    ours = train("panicles")
    passes = f"{ours.seconds / stock.seconds:.1f} of those passes"
    yield "`sam-peft train`, panicles", replace(ours, note=passes)
    stock = case("automatic_masks", photos[0])
    yield "`SamAutomaticMaskGenerator`, one panicle photo", stock
    ours = predict(model("panicles"), DATA / "panicles" / "test")
    each = ours.seconds / len(photos)
    faster = f"{stock.seconds / each:.0f} times faster"
    yield "`sam-peft predict`, each panicle photo", replace(ours, seconds=each, note=faster)


def encoder() -> Rows:
    for precision in "float32", "auto":
        yield f"matrix products, {precision}", case("rate", precision)
        yield f"encoder, 1024 px: ours, {precision}", case("forward", "ours", precision)
    for peer in "segment-anything", "transformers":
        yield f"encoder, 1024 px: {peer} as shipped", case("forward", peer, "float32")
        yield f"encoder, 1024 px: {peer} tuned", case("forward", peer, "auto", environment=TUNED)
    step = "LoRA step, 1024 px"
    yield f"{step}: transformers as shipped", case("backward", "transformers", "float32", "LoRA")
    tuned = case("backward", "transformers", "auto", "LoRA", environment=TUNED)
    yield f"{step}: transformers tuned", tuned
    yield f"{step}: ours", case("backward", "ours", "auto", "LoRA")
    yield f"{step}: ours, checkpointing", case("backward", "ours", "auto", "LoRA, checkpointing")


def adapters() -> Rows:
    data = DATA / "panicles" / "train"
    for kind, others in ("step", ("lora", "dsga", "ba", "vpt_d")), ("tile", ("lora",)):
        yield (
            f"a {kind}, `dsga_lora`",
            case("each", kind, data, "auto", "dsga_lora", "methods/lora"),
        )
        for name in others:
            yield f"a {kind}, `{name}`", case("each", kind, data, "auto", f"methods/{name}")
        integers = [("int8", held) for held in (AVX2, VNNI, {})] if kind == "tile" else []
        for precision, held in ("float32", AVX2), *integers:
            timing = case("each", kind, data, precision, "dsga_lora", environment=held)
            yield f"a {kind}, {precision}, {held.get('ONEDNN_MAX_CPU_ISA', 'not held')}", timing


def sizes() -> Rows:
    adapter = model("seeds")
    for name, folder in (("one seed scan", mosaic(1, 1)), ("4 x 4 scans", mosaic(4, 4))):
        pixels = read_image(folder / "0.jpg")[..., 0].size / 1e6
        timing = case("call", adapter, folder)
        each = f"{timing.note}; {timing.seconds / pixels:.2f} s a megapixel"
        yield f"`model(image)`, {name}, {pixels:.1f} MP", replace(timing, note=each)
    for zoom in 0.5, 2:
        path, scan = WORK / f"zoom{zoom}.png", cv2.imread(str(mosaic(1, 1) / "0.jpg"))
        cv2.imwrite(str(path), cv2.resize(scan, None, None, zoom, zoom, cv2.INTER_AREA))
        yield (
            f"`model(image)`, that scan at {zoom} times the resolution",
            case("call", adapter, path),
        )
    for copies in 1, 5:
        timing = case("after_the_encoder", adapter, mosaic(1, 2, copies))
        yield f"all after the encoder, for each of {copies}", timing
    yield "`sam-peft predict`, 4 x 4 scans", predict(adapter, mosaic(4, 4))


def batches() -> Rows:
    for copies in 1, 200:
        timing = predict(model("seeds"), mosaic(1, 1, copies, 500))
        yield f"`sam-peft predict`, {copies} of 0.25 MP", timing


def commands() -> Rows:
    yield "`sam-peft --help`", sam_peft("--help")
    sets = {
        "10 panicle photos": DATA / "panicles" / "train",
        "200 of 0.25 MP": mosaic(1, 1, 200, 500),
        "4 x 4 scans": mosaic(4, 4),
    }
    for name, folder in sets.items():
        yield f"`sam-peft inspect`, {name}", sam_peft("inspect", folder)
        yield f"metrics and report, {name}", case("scoring", folder)
    test = HERE.parent / "tools" / "test.py", "dsga_lora", model("seeds"), "--data", DATA / "seeds"
    yield "`tools/test.py`, seeds", replace(command(*test, "--work-dir", WORK / "test"), note="")


def regions() -> Rows:
    yield "`sam-peft train`, aerial, `cdtap`, 5 shots", train("aerial", "cdtap")
    query = case("call", model("aerial", "cdtap"), DATA / "aerial" / "test" / "images", 10)
    yield "`model(image)`, aerial, `cdtap`", query
    for config in "dsga_lora", "cdtap":
        lungs = case("call", model("lungs", config), DATA / "lungs" / "test" / "images", 10)
        yield f"`model(image)`, lungs, `{config}`", lungs


GROUPS = {
    group.__name__: group
    for group in (headline, encoder, adapters, sizes, batches, commands, regions)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/speed"))
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    DATA, WORK, SEED = given.data, given.work_dir, given.seed
    print("| work | seconds | peak GiB | share of the product rate | |\n|---|---|---|---|---|")
    for group in given.only:
        for title, row in GROUPS[group]():
            share = f"{row.share:.0%}" if row.share else ""
            cells = title, f"{row.seconds:.3g}", f"{row.gib:.2f}", share, row.note
            print(f"| {' | '.join(cells)} |", flush=True)
