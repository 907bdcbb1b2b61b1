import numpy as np
import pytest

from sam_peft.formats.mask import Mask
from sam_peft.formats.records import Instance
from sam_peft.models.heads import prompts
from sam_peft.models.heads.instance import InstanceHead
from sam_peft.models.heads.suppression import MaskSuppression, touching_pairs
from sam_peft.models.heads.windows import Decoded, to_mask
from sam_peft.models.sam.weights import SAMWeights


def box(left, top, right, bottom):
    return Mask(np.ones((bottom - top, right - left), bool), left, top, (500, 500))


def test_one_peak_for_each_bump_over_the_threshold():
    y, x = np.mgrid[:40, :60]
    bumps = (10, 8, 0.9), (40, 30, 0.6), (50, 5, 0.1)
    centres = sum(h * np.exp(-((x - a) ** 2 + (y - b) ** 2) / 8) for a, b, h in bumps)
    points, heights = prompts.PeakPrompts()(centres, centres.astype(np.float32), 28)
    assert points.tolist() == [[41.5, 33.5], [161.5, 121.5]]
    assert heights == pytest.approx([0.9, 0.6])


@pytest.mark.parametrize("left", range(10, 15))
def test_close_peaks_both_get_a_prompt_wherever_they_lie(left):
    y, x = np.mgrid[:20, :30]
    bumps = [
        h * np.exp(-((x - a) ** 2 + (y - 9) ** 2) / 2) for a, h in ((left, 0.8), (left + 3, 0.9))
    ]
    centres = np.maximum(*bumps).astype(np.float32)
    assert prompts.PeakPrompts()(centres, centres, 28)[1] == pytest.approx([0.8, 0.9])


def test_grid_centroids_partial_cells_and_limits(monkeypatch):
    foreground = np.zeros((20, 20), np.float32)  # 80 px: one whole cell of 64, and partial ones
    assert not len(prompts.GridPrompts(64)(foreground, foreground, 0)[0])
    foreground[2:10, 4:12] = foreground[16:, 16:] = 1
    assert prompts.GridPrompts(64)(foreground, foreground, 0)[0].tolist() == [[71, 71], [31, 23]]
    sparse = prompts.GridPrompts(64, threshold=1.0, least=1)(foreground, foreground, 0)[0]
    assert sparse.tolist() == [[71, 71]]
    said = []
    monkeypatch.setattr(prompts, "print_log", lambda message, *_: said.append(message))
    assert len(prompts.GridPrompts(64, most=1)(foreground, foreground, 0)[0]) == 1
    assert "only 1" in said[0]


def test_a_grid_centroid_on_background_moves_onto_foreground():
    ring = np.ones((16, 16), np.float32)
    ring[3:13, 3:13] = 0
    ((x, y),) = prompts.GridPrompts(64)(ring, ring, 0)[0].astype(int)
    assert ring[y // 4, x // 4] == 1


def test_suppression_by_iou_and_by_containment():
    masks = [box(0, 0, 10, 10), box(1, 0, 11, 10), box(2, 2, 5, 5), box(7, 0, 17, 10)]
    a, b, c, d = map(Instance, masks)
    assert MaskSuppression(containment=None)([a, b, c, d]) == [a, c, d]
    assert MaskSuppression()([a, b, c, d]) == [a, d]
    same, inside = Instance(b.mask, label=1), Instance(c.mask, label=1)
    assert MaskSuppression()([a, same, inside]) == [a, inside]


def test_the_sweep_finds_every_overlapping_pair():
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 200, (80, 2))
    masks = [box(*corner, *(corner + rng.integers(1, 60, 2))) for corner in corners]
    pairs = [(i, j) for i in range(80) for j in range(i + 1, 80) if masks[i].overlap(masks[j])]
    assert touching_pairs(masks) == pairs


@pytest.mark.parametrize("zoom", [0.25, 1, 2])
def test_masks_land_on_the_right_pixels(zoom):
    logits = np.full((24, 24), -5, np.float32)
    logits[4:12, 6:20] = logits[22, 1] = 5  # and a speck
    mask = to_mask(Decoded(0, logits, (32, 16, 128, 112), 1, False), (zoom, zoom), (900, 900))
    assert mask.box == tuple(edge / zoom for edge in (56, 32, 112, 64))


@pytest.mark.parametrize(
    "windows, size, widened",
    [
        ((6, 14), 28, (6, 14)),
        ((6, 14), 14, (6, 14)),
        ((6, 14), 46, (10, 14)),
        ((6, 14), 90, (14,)),
        ((4, 8, None), 46, (10, None)),
        ((6,), 90, (6,)),
    ],
)
def test_windows_widen_with_the_objects_but_the_last_stays(tiny_sam, windows, size, widened):
    parts = ({"type": name} for name in ("PeakPrompts", "MaskSuppression", "CombinedLoss"))
    head = InstanceHead(SAMWeights(tiny_sam), *parts, windows=windows, reach=3.5)
    assert head.windows_for(size) == widened
