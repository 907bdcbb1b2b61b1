import math

import numpy as np
import pytest
import torch
from scipy.ndimage import distance_transform_edt
from torchvision.ops import sigmoid_focal_loss

from sam_peft.models.losses.combined import CombinedLoss, signed_distances


def only(term, **options):
    return CombinedLoss(**{"focal": 0, "dice": 0, "boundary": 0, term: 1}, **options)


@pytest.fixture
def case():
    logits = torch.randn(2, 20, 30, generator=torch.Generator().manual_seed(0))
    truth = torch.zeros(2, 20, 30)
    truth[0, 3:11, 5:20] = truth[1, 12:, :9] = 1
    return logits, truth


@pytest.mark.parametrize("alpha", [None, 0.25])
def test_focal_equals_torchvision(case, alpha):
    expected = sigmoid_focal_loss(*case, alpha=alpha or -1, reduction="mean")
    torch.testing.assert_close(only("focal", alpha=alpha)(*case), expected)


def test_dice_and_cross_entropy_by_hand():
    logits, truth = torch.zeros(1, 2, 2), torch.tensor([[[1.0, 0], [0, 0]]])
    assert only("dice")(logits, truth).item() == pytest.approx(1 - (2 * 0.5 + 1) / (2 + 1 + 1))
    assert only("bce")(logits, truth).item() == pytest.approx(math.log(2))


def test_boundary_is_probability_times_signed_distance(case):
    logits, truth = case
    inside = truth.bool().numpy()
    edt = distance_transform_edt
    signed = np.stack([edt(~m) * ~m - (edt(m) - 1) * m for m in inside]) / math.hypot(20, 30)
    expected = (logits.sigmoid().numpy() * signed).mean()
    assert only("boundary")(logits, truth).item() == pytest.approx(expected, rel=1e-4)
    for uniform in torch.zeros_like(truth), torch.ones_like(truth):
        assert only("boundary")(logits, uniform) == 0


def test_ignored_pixels_count_in_no_term(case):
    logits, truth = case
    valid = torch.ones_like(truth, dtype=torch.bool)
    valid[:, :, 14:] = False
    loss = CombinedLoss(bce=1)
    other = torch.where(valid, logits, 9.0), torch.where(valid, truth, 1 - truth)
    torch.testing.assert_close(loss.terms(*other, valid), loss.terms(logits, truth, valid))
    assert loss(*other) != loss(logits, truth)


def test_moving_weights_follow_the_shares_and_are_state():
    loss = CombinedLoss(focal=20, momentum=0.9)
    total = loss.weigh(torch.tensor([[1.0, 2.0, -1.0]]))
    expected = torch.tensor([18.025, 0.95, 0.925])
    torch.testing.assert_close(loss.state_dict()["factors"], expected)
    assert total.item() == pytest.approx(18.025 + 1.9 - 0.925)
    loss.eval().weigh(torch.ones(1, 3))
    torch.testing.assert_close(loss.factors, expected)


def test_distances_are_exact_so_that_a_seed_fixes_a_run():
    masks = np.random.default_rng(0).random((8, 96, 128)) < 0.002
    outside = np.stack([distance_transform_edt(~mask) for mask in masks]).astype(np.float32)
    ours = signed_distances(torch.from_numpy(masks)).numpy()
    assert np.array_equal(ours[~masks], outside[~masks] / np.float32(160))
