import numpy as np
import pytest
import torch.nn.functional as F

from sam_peft.errors import UserError
from sam_peft.inference.tiling import Tiling


@pytest.mark.parametrize("shape", [(224, 224), (700, 333), (30, 1500), (5, 5)])
@pytest.mark.parametrize("overlap", [0, 16, 64])
def test_blending_a_local_function_gives_that_of_the_whole_image(shape, overlap):
    tiling = Tiling(overlap=overlap, batch=3)
    image = tiling.resize(np.random.default_rng(0).integers(0, 255, (*shape, 3), np.uint8), shape)
    assert np.allclose(image.shape[:2], shape, rtol=0.075)
    pooled = tiling.blend(image, lambda tiles: [F.avg_pool2d(tiles / 255, s) for s in (4, 16)])
    for stride, maps in zip((4, 16), pooled, strict=True):
        h, w = image.shape[0] // stride, image.shape[1] // stride
        cells = image[: h * stride, : w * stride].reshape(h, stride, w, stride, 3)
        np.testing.assert_allclose(maps[:h, :w].float(), cells.mean((1, 3)) / 255, atol=2e-3)


def test_a_small_excess_costs_no_further_tile():
    assert Tiling().fit(440) == 432
    assert Tiling().starts(432) == [0, 208]


def test_an_absurd_scale_is_refused():
    with pytest.raises(UserError, match="--scale"):
        Tiling().resize(np.zeros((10, 10, 3), np.uint8), (1e6, 1e6))
