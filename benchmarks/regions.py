"""Train CDTAP on a few images of DATA/train, and score all of DATA/test.

Each run is kept in the work folder, and is not trained again. IoU is from pixels summed over the
test images, at their own size, in per cent.
"""

import argparse
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F

import sam_peft
from sam_peft.arguments import add_run, run_command, to_options
from sam_peft.datasets.episodes import EpisodeDataset, two_sides
from sam_peft.engine.adapter_file import FILE_NAME
from sam_peft.engine.configs import Options, load_config
from sam_peft.engine.runner import build_runner
from sam_peft.formats.folders import read_data
from sam_peft.formats.images import read_image
from sam_peft.formats.records import Record
from sam_peft.models.segmentors.tavp import TAVP
from sam_peft.registry import DATASETS

_encoded: dict[bytes, tuple[torch.Tensor, ...]] = {}


def trained(name: str, options: Options) -> TAVP:
    """The model of a run. A frozen encoder sees each test image once, whatever the runs."""
    if not Path(options.work_dir, FILE_NAME).exists():
        config = load_config(name, options)
        config.model.legend = asdict(DATASETS.build(config.train_dataloader.dataset).legend)
        config.quiet = config.resume = True
        build_runner(config).train()
    model = sam_peft.load(options.work_dir).module
    encode = model.backbone.forward

    def remembered(pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        key = hashlib.sha256(pixels.cpu().numpy().tobytes()).digest()
        key += bytes(model.base_identity) + bytes(model.backbone.out_indices)
        if key not in _encoded:
            _encoded[key] = encode(pixels)
        return _encoded[key]

    if not model.backbone.adapters:
        model.backbone.forward = remembered
    return model


def overlaps(
    logits: Callable[[np.ndarray], np.ndarray], records: Sequence[Record], classes: int
) -> np.ndarray:
    """(2, true classes, maps): the IoU of each map above 0, and of each map where it is highest."""
    counts = 0
    for record in records:
        maps = np.atleast_3d(cv2.resize(logits(read_image(record.path)), record.shape[::-1]))
        maps = maps.reshape(-1, maps.shape[2])
        found = np.stack([maps > 0, maps == maps.max(1, keepdims=True)]).astype(np.float32)
        sides = np.stack([two_sides(record, label) for label in range(classes)], 1)
        own, rest = sides.reshape(2, classes, -1).astype(np.float32)
        both = own @ found, own.sum(1, keepdims=True) + rest @ found
        counts = counts + np.array(both, np.float64)
    return 100 * counts[0] / counts[1]


def score(model: TAVP, records: Sequence[Record]) -> dict[str, float]:
    classes = model.legend.classes
    alone, together = overlaps(model.logits, records, len(classes))
    figures = {"mIoU": alone.diagonal().mean()}
    if len(classes) > 1:
        figures["with another class's support"] = alone[~np.eye(len(classes), dtype=bool)].mean()
        if model.legend.background is None:
            figures["all classes in one map"] = together.diagonal().mean()
        figures |= dict(zip(classes, alone.diagonal(), strict=True))
    return figures


@torch.no_grad()
def plain_matching(
    model: TAVP, shots: EpisodeDataset, labels: list[int], records: Sequence[Record]
) -> np.ndarray:
    """The mIoU of the nearer masked average by cosine: on each frozen level, and on their sum."""

    def encode(tiles: torch.Tensor) -> list[torch.Tensor]:
        pixels = model.data_preprocessor.normalise(tiles)
        return [*model.cnn(pixels), model.backbone(pixels)[-1]]

    def levels(image: np.ndarray) -> list[torch.Tensor]:
        resized = model.resized(image, None)
        spanned = [max(model.tiling.size, length) for length in resized.shape[1::-1]]
        with model.autocast():
            return [
                maps.float() for maps in model.tiling.blend(cv2.resize(resized, spanned), encode)
            ]

    sums: dict[tuple[int, int], torch.Tensor] = {}
    for (image, record), own in shots.support_images():
        for level, maps in enumerate(levels(image)):
            for label in own.intersection(labels):
                sides = torch.from_numpy(two_sides(record, label)).to(maps)
                total = F.adaptive_avg_pool2d(sides, maps.shape[:2]).flatten(1) @ maps.flatten(0, 1)
                sums[label, level] = sums.get((label, level), 0) + total

    def margins(image: np.ndarray) -> np.ndarray:
        each = []
        for level, maps in enumerate(levels(image)):
            pairs = F.normalize(torch.stack([sums[label, level] for label in labels]), dim=2)
            margin = F.normalize(maps, dim=2) @ (pairs[:, 0] - pairs[:, 1]).T
            each.append(np.atleast_3d(cv2.resize(margin.cpu().numpy(), image.shape[1::-1])))
        return np.dstack([*each, sum(each)])

    ious = overlaps(margins, records, len(shots.legend.classes))[0][labels]
    return ious.reshape(len(labels), -1, len(labels)).diagonal(0, 0, 2).mean(1)


def score_unseen(
    model: TAVP, options: Options, unseen: Sequence[str], records: Sequence[Record]
) -> dict[str, float]:
    shots = EpisodeDataset(options.shots, data_root=options.data, seed=options.seed, task="regions")
    labels = [shots.legend.classes.index(name) for name in unseen]
    model.use_support(shots.support_images(), shots.legend, model.scale)
    ious = overlaps(model.logits, records, len(shots.legend.classes))[0].diagonal()[labels]
    *each_level, summed = plain_matching(model, shots, labels, records)
    return {
        "mIoU of the unseen": ious.mean(),
        "plain prototype matching": summed,
        "the same on the level that scores best": max(each_level),
        **dict(zip(unseen, ious, strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", help="a labelled folder with train/ and test/")
    parser.add_argument("--configs", nargs="+", default=["cdtap"], metavar="NAME")
    parser.add_argument("--shots", nargs="+", type=int, default=[1, 5], dest="sizes", metavar="K")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N")
    parser.add_argument("--unseen", nargs="+", metavar="CLASS", help="train without these classes")
    parser.add_argument("--work-dir", default="work_dirs/regions", metavar="DIR")
    add_run(parser)
    arguments = parser.parse_args()
    data, unseen = read_data(arguments.data, "regions"), arguments.unseen or []
    if "test" not in data.splits or not set(unseen) < set(data.legend.classes):
        parser.error(f"DATA needs a test split, and --unseen takes some of {data.legend.classes}")
    options, records = to_options(arguments), data.splits["test"]
    if unseen:
        seen = [name for name in data.legend.classes if name not in unseen]
        options.cfg_options["train_dataloader.dataset.classes"] = seen

    for name in arguments.configs:
        for options.shots in arguments.sizes:
            rows = []
            for options.seed in arguments.seeds:
                run = repr((Path(arguments.data).resolve(), options.weights, options.cfg_options))
                tag = hashlib.sha256(run.encode()).hexdigest()[:8]
                folder = f"{Path(name).stem}_{options.shots}shot_seed{options.seed}_{tag}"
                options.work_dir = Path(arguments.work_dir, folder)
                model = trained(name, options)
                rows.append(
                    score_unseen(model, options, unseen, records)
                    if unseen
                    else score(model, records)
                )
            print(f"{name}, {options.shots} shots, seeds {arguments.seeds}", flush=True)
            for key in rows[0]:
                each = [row[key] for row in rows]
                listed = ", ".join(f"{value:.1f}" for value in each)
                print(f"  {key}: mean {np.mean(each):.1f}, worst {min(each):.1f} ({listed})")


if __name__ == "__main__":
    raise SystemExit(run_command(main))
