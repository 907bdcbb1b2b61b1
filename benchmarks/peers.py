"""Score two peers on DATA/test: stock SAM's automatic masks, and a U-Net with a watershed.

The U-Net has an ImageNet ResNet-18 for its encoder. It trains on the default recipe's crops,
targets and foreground loss for a given time. The training images then choose its watershed's
settings, and whether it takes a second look at each image's own scale, as our models do.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from cases import stock_sam
from scipy import ndimage
from segment_anything import SamAutomaticMaskGenerator
from skimage.segmentation import watershed
from torch import Tensor, nn
from torchvision.models import resnet18

import sam_peft.plugin
from sam_peft.datasets.few_shot import DrawSampler, FewShotDataset
from sam_peft.datasets.scale import typical_size
from sam_peft.engine.configs import DEFAULT_CONFIG, Options, load_config
from sam_peft.engine.training import headline
from sam_peft.evaluation.matching import match_objects
from sam_peft.evaluation.scoring import score_results
from sam_peft.formats.images import read_image
from sam_peft.formats.mask import Mask, paint
from sam_peft.formats.records import Instance, Record
from sam_peft.inference.maps import as_bytes
from sam_peft.inference.result import Result
from sam_peft.models.cdtap.cnn import REPOSITORIES
from sam_peft.models.losses.combined import CombinedLoss
from sam_peft.models.sam.memory import keep_freed_pages
from sam_peft.models.sam.precision import autocast
from sam_peft.models.sam.weights import locate, read_tensors
from sam_peft.models.segmentors.preprocessor import SAMPreprocessor
from sam_peft.registry import DATASETS

CPU = torch.device("cpu")
Segment = Callable[[np.ndarray], Result]


def automatic_masks(shots: FewShotDataset) -> Segment:
    """As shipped, less the masks that are smaller or larger than any labelled object."""
    generator = SamAutomaticMaskGenerator(stock_sam())
    areas = [one.mask.area for record in shots.records for one in record.instances]

    def segment(image: np.ndarray) -> Result:
        found = [
            Instance(Mask.from_array(one["segmentation"]), 0, one["predicted_iou"])
            for one in generator.generate(image)
            if min(areas) <= one["area"] <= max(areas)
        ]
        found.sort(key=lambda one: -one.score)
        covered = paint([one.mask for one in found], [255] * len(found), image.shape[:2], np.uint8)
        return Result(shots.legend, image.shape[:2], found, covered)

    return segment


def _convolutions(channels: int, out: int) -> nn.Module:
    pairs = (channels, out), (out, out)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Conv2d(*pair, 3, 1, 1, bias=False), nn.BatchNorm2d(out), nn.ReLU(True))
            for pair in pairs
        )
    )


class UNet(nn.Module):
    """From uint8 RGB (B, 3, H, W) to the logits of the foreground and the centre map."""

    def __init__(self) -> None:
        super().__init__()
        self.preprocessor, net = SAMPreprocessor(), resnet18()  # SAM normalises as ImageNet does
        net.load_state_dict(read_tensors(locate("resnet18", REPOSITORIES)))
        stem = nn.Sequential(net.conv1, net.bn1, net.relu)
        first = nn.Sequential(net.maxpool, net.layer1)
        self.down = nn.ModuleList([stem, first, net.layer2, net.layer3, net.layer4])
        self.up = nn.ModuleList(map(_convolutions, (768, 384, 192, 128), (256, 128, 64, 32)))
        self.out = nn.Conv2d(32, 2, 1)
        nn.init.constant_(self.out.bias, -2)
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        maps = self.preprocessor.normalise(pixels).contiguous(memory_format=torch.channels_last)
        skips = []
        with autocast(CPU, "auto"):
            for stage in self.down:
                skips.append(maps := stage(maps))
            for stage, skip in zip(self.up, skips[-2::-1], strict=True):
                maps = stage(torch.cat([F.interpolate(maps, skip.shape[2:]), skip], 1))
            maps = self.out(maps)
        return F.interpolate(maps.float(), pixels.shape[2:], mode="bilinear")


def train_unet(shots: FewShotDataset, seconds: float, rate: float, batch: int) -> UNet:
    torch.manual_seed(shots.seed)
    net, mask_loss, draws = UNet(), CombinedLoss(), iter(DrawSampler(shots, shots.seed))
    optimiser = torch.optim.AdamW(net.parameters(), rate, weight_decay=1e-4, fused=True)
    start = time.perf_counter()
    while (done := (time.perf_counter() - start) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = rate * min(20 * done, (1 + math.cos(math.pi * done)) / 2)
        crops = [shots[key] for key in itertools.islice(draws, batch)]
        logits = net(torch.stack([crop["inputs"].flip(0) for crop in crops]))
        maps = torch.stack([crop["data_samples"].maps for crop in crops])
        valid = torch.stack([crop["data_samples"].valid for crop in crops])
        centres = F.binary_cross_entropy_with_logits(logits[:, 1], maps[:, 1], valid.float())
        (mask_loss(logits[:, 0], maps[:, 0], valid) + 5 * centres).backward()
        optimiser.step()
        optimiser.zero_grad()
    return net.eval()


def flood(maps: np.ndarray, seed: float, least: float) -> list[Instance]:
    """The objects in probabilities (H, W, 2), grown from where the centre map is over `seed`."""
    foreground, centres = np.moveaxis(maps, 2, 0)
    ids = watershed(-centres, ndimage.label(centres > seed)[0], mask=foreground > 0.5)
    found = []
    for number, box in enumerate(ndimage.find_objects(ids), 1):
        if box and (own := ids[box] == number).sum() >= least:
            mask = Mask(own, box[1].start, box[0].start, ids.shape)
            found.append(Instance(mask, 0, float(centres[box][own].max())))
    return sorted(found, key=lambda one: -one.score)


def unet_with_watershed(shots: FewShotDataset, net: UNet) -> Segment:
    size = shots.scale.size

    @torch.no_grad()
    def look(image: np.ndarray, zoom: float) -> np.ndarray:
        h, w = (max(32, round(length)) for length in shots.scale.shape(image.shape, zoom))
        method = cv2.INTER_AREA if h < len(image) else cv2.INTER_CUBIC
        pixels = torch.from_numpy(cv2.resize(image, (w, h), interpolation=method)).movedim(2, 0)
        return cv2.resize(net(pixels[None])[0].sigmoid().movedim(0, 2).numpy(), image.shape[1::-1])

    def maps_of(image: np.ndarray, maps: np.ndarray, twice: bool) -> tuple[np.ndarray, float]:
        """After a first look's `maps`: the probabilities, and the root area that suits them."""
        if not twice or not (found := flood(maps, 0.5, 0.05 * size**2)):
            return maps, size
        own = np.clip(typical_size([one.mask.area for one in found]), size / 2, size * 8)
        return look(image, size / own), own

    def result(maps: np.ndarray, typical: float, seed: float, share: float) -> Result:
        found = flood(maps, seed, share * typical**2)
        return Result(shots.legend, maps.shape[:2], found, as_bytes(maps[..., 0]))

    images = [read_image(record.path) for record in shots.records]
    firsts = [(image, look(image, 1)) for image in images]
    seen = {twice: [maps_of(*first, twice) for first in firsts] for twice in (False, True)}

    def training_f1(setting: tuple[bool, float, float]) -> float:
        twice, seed, share = setting
        results = (result(*maps, seed, share) for maps in seen[twice])
        each = list(map(match_objects, shots.records, results))
        hits = sum(matches.hit[:, 0].sum() for matches in each)
        return 2 * hits / sum(len(matches.hit) + len(matches.missed) for matches in each)

    settings = itertools.product((False, True), (0.3, 0.4, 0.5, 0.6, 0.7), (0.05, 0.15, 0.3))
    twice, *best = max(settings, key=training_f1)
    return lambda image: result(*maps_of(image, look(image, 1), twice), *best)


def report(name: str, segment: Segment, records: Sequence[Record], folder: Path) -> None:
    start = time.perf_counter()
    pairs = [(record, segment(read_image(record.path))) for record in records]
    each = (time.perf_counter() - start) / len(records)
    metrics = score_results(pairs, pairs[0][1].legend, folder, title=name)
    print(f"{name}, {len(records)} images: {headline(metrics)}, {each:.2f} s each", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", help="one class of object, in train/ and test/")
    parser.add_argument("--seconds", type=float, default=100, help="of the U-Net's training")
    parser.add_argument("--rates", nargs="*", type=float, default=[1e-3], help="a U-Net for each")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--automatic", type=int, default=2, help="test images for stock SAM")
    parser.add_argument("--model", help="one of ours, to score and time on the same images")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/peers"))
    given = parser.parse_args()
    keep_freed_pages()
    config = load_config(DEFAULT_CONFIG, Options(given.work_dir, given.data))
    shots = DATASETS.build(config.train_dataloader.dataset)
    if "test" not in shots.data.splits or len(shots.legend.classes) > 1:
        parser.error("DATA needs one class, and a test split")
    test, folder = shots.data.splits["test"], given.work_dir / Path(given.data).resolve().name
    for rate in given.rates:
        segment = unet_with_watershed(shots, train_unet(shots, given.seconds, rate, given.batch))
        report(f"U-Net at a rate of {rate}", segment, test, folder / f"unet{rate}")
    few = test[: given.automatic]
    if few:
        report("Automatic masks", automatic_masks(shots), few, folder / "sam")
    if given.model:
        model = sam_peft.load(given.model)
        for records in filter(None, (test, few)):
            report("Ours", model, records, folder / f"ours{len(records)}")


if __name__ == "__main__":
    main()
