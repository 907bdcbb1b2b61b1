"""Prototypes, cycle matching and the anchor transform, on cases worked out by hand."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sam_peft.models.cdtap.anchors import AnchorTransform
from sam_peft.models.cdtap.prototypes import (
    UNKNOWN,
    Support,
    as_tokens,
    cycle_matches,
    describe,
    enhance,
    gather,
    similarity_prior,
)

FINE = torch.tensor([[[1.0, 2, 3, 4], [5, 6, 7, 8]]])
COARSE = torch.tensor([[[10.0, 30]]])


def example(foreground, background=None, levels=(FINE, COARSE)):
    foreground = torch.as_tensor(foreground).float()
    background = 1 - foreground if background is None else torch.as_tensor(background).float()
    return describe(levels, torch.stack([foreground, background]), as_tokens(levels))


def test_prototypes_are_masked_averages_at_each_level():
    support = gather([[example([[1, 1, 1, 0], [1, 1, 0, 0]])]], 2)
    # The coarse cells are covered wholly and by a quarter.
    foreground = [(1 + 2 + 3 + 5 + 6) / 5, (10 + 30 / 4) / 1.25]
    assert_close(support.prototypes, torch.tensor([[foreground, [(4 + 7 + 8) / 3, 30]]]))
    assert_close(support.tokens, torch.tensor([[[3.5, 10], [5.5, 30]]]))
    assert support.regions.tolist() == [[0, 1]]


def test_ignored_pixels_are_in_neither_prototype():
    support = gather([[example([[1, 0, 0, 0]] * 2, [[0, 1, 0, 0], [0, 0, 0, 1]])]], 2)
    assert_close(support.prototypes[0, :, 0], torch.tensor([3.0, 5.0]))
    assert support.regions.tolist() == [[0, UNKNOWN]]


def test_shots_count_by_their_area():
    shots = [example([[1, 0, 0, 0], [0, 0, 0, 0]]), example([[0, 0, 1, 1], [0, 0, 0, 1]])]
    assert gather([shots], 4).prototypes[0, 0, 0].item() == pytest.approx((1 + 3 + 4 + 8) / 4)


def test_a_mask_smaller_than_a_cell_gives_that_cell():
    speck = torch.zeros(32, 64)
    speck[20, 40] = 1
    assert_close(gather([[example(speck)]], 2).prototypes[0, 0], torch.tensor([7.0, 30.0]))


def test_an_empty_region_has_a_zero_prototype():
    support = gather([[example(torch.zeros(2, 4))], [example(torch.ones(2, 4))]], 2)
    assert support.prototypes.tolist() == [[[0, 0], [4.5, 20]], [[4.5, 20], [0, 0]]]


def at(*degrees):
    angles = torch.tensor(degrees, dtype=torch.float32).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], 1)


def on_a_circle(degrees, regions):
    return Support(at(10, 100)[None], at(*degrees)[None], torch.tensor([regions]))


def test_only_matches_that_lead_back_into_their_region_survive():
    support = on_a_circle([0, 40, 60, 120], [0, 0, 1, 1])
    support.tokens[0, 1] *= 9  # lengths play no part
    # 0 > 5 > 0 survives. 40 > 55 > 60 ends in the background. 60 > 55 > 60 and 120 > 110 > 120
    # survive. Nothing reaches 200.
    query = at(5, 55, 110, 200)
    assert cycle_matches(support, query).int().tolist() == [[[1, 0, 0, 0], [0, 1, 1, 0]]]
    own = torch.stack([query[0], (query[1] + query[2]) / 2])
    assert_close(enhance(support, query, 0.25)[0], 0.75 * at(10, 100) + 0.25 * own)


def test_with_no_survivor_the_support_prototype_stands_alone():
    merged = enhance(on_a_circle([0, 90], [0, 1]), at(80), 0.5)[0]
    assert_close(merged, torch.stack([at(10)[0], at(100, 80).mean(0)]))


def test_a_way_back_to_an_unknown_position_does_not_count():
    assert not cycle_matches(on_a_circle([0, 20], [0, UNKNOWN]), at(18)).any()


def test_the_prior_runs_from_the_background_to_the_foreground():
    prototypes = torch.stack([3 * at(0, 90), at(30, 30)])
    features = torch.tensor([[2.0, 0], [0, 5], [1, 1], [4, 3]]).T
    expected = torch.tensor([[1, -1, 0, 0.8 - 0.6], [0, 0, 0, 0]])
    assert_close(similarity_prior(features, prototypes), expected)


def test_an_inverted_example_is_that_of_the_inverted_mask():
    sides = [[1, 0, 0, 0]] * 2, [[0, 0, 1, 1]] * 2
    assert_close(example(*sides).inverted(), example(*sides[::-1]))


def transformed(transform, vectors, prototypes):
    """W times each of `vectors` (N, D), as columns."""
    return transform(vectors.T[:, None], prototypes[None], (1, len(vectors)))[0, :, 0]


def test_w_by_hand():
    transform = AnchorTransform(2)
    transform.anchors.data = torch.tensor([[3.0, 0], [4, 2]])
    # P is e1 and (0.6, 0.8, 0); A is (0.6, 0.8) and (0, 1); e2 is (p2 - 0.6 p1) / 0.8.
    w = transformed(transform, torch.eye(3), torch.tensor([[2.0, 0, 0], [3, 4, 0]]))
    assert_close(w, torch.tensor([[0.6, -0.45, 0], [0.8, 0.65, 0]]))


@pytest.mark.parametrize("low_precision", [False, True])
def test_w_p_equals_a(low_precision):
    torch.manual_seed(0)
    transform, prototypes = AnchorTransform(16), torch.rand(2, 64)
    with torch.autocast("cpu", torch.bfloat16, enabled=low_precision):
        product = transformed(transform, F.normalize(prototypes), prototypes)
    assert_close(product, F.normalize(transform.anchors, dim=0))


@pytest.mark.parametrize("other", [[1, 2, 2], [1, 2, 2.00001], [0, 0, 0]])
def test_w_is_bounded_where_the_prototypes_coincide_or_one_is_empty(other):
    transform = AnchorTransform(4)
    w = transformed(transform, torch.eye(3), torch.tensor([[1.0, 2, 2], other]))
    w.sum().backward()
    assert 0 < w.abs().max() <= 1
    assert transform.anchors.grad.isfinite().all()
