import cv2
import numpy as np
import pytest
import torch.nn.functional as F

from sam_peft.datasets.scale import WorkingScale
from sam_peft.errors import UserError
from sam_peft.formats.records import Legend
from sam_peft.inference.maps import region_logits, to_regions
from sam_peft.inference.tiling import Tiling


def ramps(shape):
    """Red rises downwards and green to the right, so that any turn that is not undone shows."""
    rows, columns = np.indices(shape) + 0.5
    return np.dstack([rows / shape[0], columns / shape[1], np.zeros(shape)])


@pytest.mark.parametrize("shape", [(300, 500), (90, 260)])
@pytest.mark.parametrize("side, tiles_of_one", [(0, False), (224, True)])
def test_the_looks_at_a_region_land_on_each_other(shape, side, tiles_of_one):
    seen = []

    def encode(tiles):
        seen.extend(tiles)
        return [F.avg_pool2d(tiles / 255, 4)]

    image = (255 * ramps(shape)).round().astype(np.uint8)
    tiling = Tiling(region_zooms=(1, 1.4, 0.8, 2))
    logits = region_logits(image, WorkingScale(side=side), None, tiling, encode)
    assert np.abs(cv2.resize(logits, shape[::-1]) - ramps(shape))[8:-8, 8:-8].max() < 0.02
    assert (len(seen) == 1) == tiles_of_one


@pytest.mark.parametrize("zooms", [(), (1, 100), (0,), (1,) * 9])
def test_absurd_zooms_are_refused(zooms):
    with pytest.raises(UserError, match="region_zooms"):
        Tiling(region_zooms=zooms)


def test_an_image_with_no_region_is_doubtful_however_low_its_map():
    legend = Legend("regions", ("lesion",), (255,))
    empty, full = (to_regions(legend, np.full((8, 8, 1), x, np.float32), (32, 32)) for x in (-6, 6))
    assert empty.doubt == 0.5 and full.doubt < 0.01
