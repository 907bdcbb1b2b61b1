"""Training episodes and the benchmark's test episodes."""

import cv2
import numpy as np
import pytest

from sam_peft.datasets.episodes import EpisodeDataset, choose_supports, difference
from sam_peft.datasets.protocol import BenchmarkEpisodes
from sam_peft.errors import UserError

VIEWS = [{"type": "RandomCrop", "size": 96}, {"type": "RandomColour"}]
IMAGES = [{"type": "LoadImage"}, {"type": "PackImage"}]


def episodes(root, seeds, **arguments):
    dataset = EpisodeDataset(data_root=root, pipeline=VIEWS, scale={"crop": 96}, **arguments)
    return [dataset[0, seed]["data_samples"].episode for seed in seeds]


def keys(episode):
    return episode.query.key, {c: [v.key for v in views] for c, views in episode.supports.items()}


def test_each_class_gets_its_shots_and_fair_examples_come_first():
    shares = np.array([[0.5, 0, 0.01, 0.3, 1], [0, 0.2, 0, 0, 0]])
    for seed in range(5):
        first, second = choose_supports(shares, 3, seed)
        assert set(first[:2]) == {0, 3} and first[2] == 2 and second == [1]


def test_shots_bound_the_images_that_training_sees(fields):
    dataset = EpisodeDataset(1, data_root=fields)
    labels = sorted(label for _, own in dataset.support_images() for label in own)
    assert labels == [0, 1, 2]
    assert {record.name for record in dataset.records} == set().union(*dataset.supports)
    with pytest.raises(UserError, match="there are 4"):
        EpisodeDataset(5, data_root=fields)


@pytest.mark.parametrize(("images", "kept"), [(8, 8), (300, 256)])
def test_empty_images_are_queries_and_never_support(tmp_path, images, kept):
    for index in range(images):
        mask = np.pad(np.full((8, 8), 255 * bool(index % 4), np.uint8), 4)
        cv2.imwrite(str(tmp_path / f"{index}.png"), mask // 2 + 9)
        cv2.imwrite(str(tmp_path / f"{index}_mask.png"), mask)
    dataset = EpisodeDataset(data_root=tmp_path, pipeline=VIEWS[:1], scale={"crop": 96})
    empty = {record.name for record in dataset.records if not record.instances}
    assert (len(dataset), len(empty)) == (kept, kept / 4)
    assert len(dataset.supports[0]) == min(20, kept - len(empty))
    drawn = [dataset[0, seed]["data_samples"].episode for seed in range(100)]
    assert 12 < sum(episode.query.record.name in empty for episode in drawn) < 38
    assert not empty & {view.record.name for one in drawn for view in one.supports[0]}


def test_a_class_that_one_image_of_many_shows_is_in_its_support_views(tmp_path):
    for index in range(40):
        mask = np.zeros((200, 200), np.uint8)
        mask[:100, :100], mask[180:, 180:] = 1, 2 * (index == 0)
        cv2.imwrite(str(tmp_path / f"{index}.png"), mask * 90 + index)
        cv2.imwrite(str(tmp_path / f"{index}_mask.png"), mask)
    (tmp_path / "classes.txt").write_text("background\ncommon\nrare\n")
    crop = [{"type": "RandomCrop", "size": 32}]
    for seed in range(4):
        folder = {"data_root": tmp_path, "task": "regions", "scale": {"crop": 32}, "seed": seed}
        dataset = EpisodeDataset(views=79, pipeline=crop, **folder)
        views = dataset[0, 0]["data_samples"].episode.supports[1]
        assert any(one.label == 1 for view in views for one in view.record.instances)


def test_left_out_classes_become_background(fields):
    dataset = EpisodeDataset(classes=["water"], data_root=fields)
    assert dataset.legend.classes == ("water",)
    assert all(len(record.instances) == 1 and not record.ignore for record in dataset.records)
    with pytest.raises(UserError, match="No class lava"):
        EpisodeDataset(classes=["lava"], data_root=fields)


def test_episodes_come_from_a_bounded_bank_and_supports_show_their_class(fields):
    drawn = episodes(fields, range(30), views=8, ways=2)
    assert len({episode.query.key for episode in drawn}) == 8
    for episode in drawn:
        assert len(episode.supports) == 2
        for label, views in episode.supports.items():
            assert all(label in [one.label for one in view.record.instances] for view in views)


def test_an_episode_depends_on_its_seed_alone(fields):
    in_order = episodes(fields, range(25), views=12)[20:]
    assert list(map(keys, in_order)) == list(map(keys, episodes(fields, range(20, 25), views=12)))


def test_redrawing_keeps_the_supports_unlike_the_query(fields):
    def differences(redraws):
        return np.array(
            [
                difference(episode.query, view)
                for episode in episodes(fields, range(40), views=8, redraws=redraws)
                for view in episode.supports[0]
            ]
        )

    plain, redrawn = differences(0), differences(3)
    assert (redrawn == 0).mean() < (plain == 0).mean() / 2
    assert redrawn.mean() > 1.1 * plain.mean()


def test_redraws_end_where_all_views_are_alike(fields):
    (episode,) = episodes(fields, [3], shots=1, classes=["soil"], views=1)
    assert episode.supports[0][0] is episode.query


def test_test_episodes_are_seeded_balanced_and_keep_the_query_apart(fields):
    def build(**arguments):
        return BenchmarkEpisodes(
            18, 5, data_root=fields, split="test", pipeline=IMAGES, **arguments
        )

    dataset = build()
    assert dataset.episodes == build().episodes != build(seed=1).episodes
    assert [label for label, *_ in dataset.episodes] == [0, 1, 2] * 6
    for index in range(len(dataset)):
        sample = dataset[index]["data_samples"]
        shots = {shot.record.path for shot in sample.support}
        assert len(shots) == 5 and sample.record.path not in shots
        assert sample.record.path.name.startswith("test")
    assert max(query for _, query, _ in build(all_queries=True).episodes) > 2


def test_training_images_are_queries_only_on_request(fields):
    with pytest.raises(UserError, match="no test split"):
        BenchmarkEpisodes(data_root=fields / "train", split="test")
    with pytest.raises(UserError, match="too few"):
        BenchmarkEpisodes(shots=7, data_root=fields, split="test")


def test_a_class_whose_shot_is_held_out_takes_another_image(fields):
    whole = EpisodeDataset(1, data_root=fields)
    fold = EpisodeDataset(1, data_root=fields, held_out=sorted(whole.supports[0]))
    kept = [shot.record.name for shot, own in fold.support_images() if 0 in own]
    assert kept == [fold.records[0].name]
