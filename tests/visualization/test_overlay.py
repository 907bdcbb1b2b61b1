import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from sam_peft.visualization.overlay import OVERLAY_PIXELS, draw_overlay, write_overlay
from tests.drawn_results import FRUIT, PODS, SHAPE, box, record_of


def test_only_masks_are_drawn_on_and_holes_stay_open():
    ring, other, same = box(10, 10, 40, 40), box(70, 10, 20, 20, 1), box(100, 10, 20, 20)
    ring.mask.crop[10:30, 10:30] = False
    photo = np.full((*SHAPE, 3), 60, np.uint8)
    drawn = draw_overlay(photo, record_of([ring, other, same]), FRUIT)
    masks = np.asarray(ring.mask) | np.asarray(other.mask) | np.asarray(same.mask)
    assert np.array_equal((drawn != 60).any(2), masks)
    assert (photo == 60).all()
    assert tuple(drawn[15, 15]) == tuple(drawn[15, 110]) != tuple(drawn[15, 80])


@pytest.mark.parametrize("shape", [(3000, 4000), (10, 70_000)])
def test_large_photos_shrink_with_their_masks_in_place(shape, tmp_path):
    quarter = box(shape[1] // 2, 0, shape[1] // 4, shape[0], shape=shape)
    photo = np.zeros((*shape, 3), np.uint8)
    write_overlay(tmp_path / "a.jpg", photo, record_of([quarter], shape=shape), PODS)
    drawn = np.asarray(Image.open(tmp_path / "a.jpg").convert("L"))
    assert drawn.size < OVERLAY_PIXELS * 1.01
    columns = np.flatnonzero(drawn[len(drawn) // 2] > 20) / drawn.shape[1]
    assert columns[[0, -1]] == pytest.approx([0.5, 0.75], abs=0.002)


def test_drawing_needs_no_torch():
    code = (
        "import sys, sam_peft.visualization.overlay, sam_peft.datasets.sample;"
        "assert not {'torch', 'mmengine'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
