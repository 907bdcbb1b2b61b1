import json
import pickle
import weakref

import pytest
from pycocotools.coco import COCO

from sam_peft.errors import UserError
from sam_peft.evaluation import CountMetric, ForegroundMetric, ObjectMetric, ReportMetric
from sam_peft.evaluation.scoring import score_results
from tests.drawn_results import PODS, box, photograph, record_of, result_of, score
from tests.two_ranks import run_ranks


def make_pairs(folder, images=3):
    for index in range(images):
        truths = [box(12 * k, 10, 8, 8) for k in range(index + 2)]
        found = [box(12 * k, 10, 8, 7, score=1 - k / 20) for k in range(2 * index)]
        yield record_of(truths, path=photograph(folder / f"{index}.png", truths)), result_of(found)


def test_the_file_holds_what_the_metrics_give(tmp_path):
    pairs, out = list(make_pairs(tmp_path)), tmp_path / "out"
    metrics = score_results(iter(pairs), PODS, out, title="Test score")
    kinds = ObjectMetric, CountMetric, ForegroundMetric
    assert metrics == {k: v for kind in kinds for k, v in score(kind(), pairs).items()}
    assert metrics["count/error"] == pytest.approx(3 / 9)
    assert json.loads((out / "metrics.json").read_text()) == metrics
    assert {path.name for path in out.iterdir()} == {"metrics.json", "report.html"}


def test_masks_are_let_go(tmp_path):
    held = []

    def watched():
        for record, result in make_pairs(tmp_path, 6):
            assert sum(each() is not None for each in held) <= 2
            held.extend([weakref.ref(record.instances[0].mask), weakref.ref(result.foreground)])
            yield record, result

    score_results(watched(), PODS, tmp_path / "out", title="Test score")


def test_nothing_to_score_is_refused(tmp_path):
    with pytest.raises(UserError, match="no labelled image"):
        score_results([], PODS, tmp_path, title="Test score")


def test_images_and_labels_are_not_overwritten(tmp_path):
    (tmp_path / "labels.json").write_text("{}")
    with pytest.raises(UserError, match=r"labels\.json"):
        ReportMetric(tmp_path, out_file=tmp_path / "labels.json")
    with pytest.raises(UserError, match="holds the images"):
        score(ReportMetric(tmp_path, show_dir=tmp_path), list(make_pairs(tmp_path)))


def test_written_predictions_are_replaced_unless_mended(tmp_path):
    pairs, found = list(make_pairs(tmp_path)), tmp_path / "out/found.json"
    for some in pairs, pairs[:1]:
        score(ReportMetric(tmp_path / "out", out_file=found), some)
        assert len(COCO(found).imgs) == len(some)
    found.write_text(found.read_text().replace("pod", "seed"))
    with pytest.raises(UserError, match="has been edited"):
        ReportMetric(tmp_path / "out", out_file=found)


RANK = """
import json, pickle, sys
from pathlib import Path
import torch.distributed
from mmengine.dataset import DefaultSampler
from sam_peft.evaluation import ReportMetric
torch.distributed.init_process_group("gloo")
pairs, out = pickle.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2])
metric = ReportMetric(out, show_dir=out / "shown", out_file=out / "found.json")
for index in DefaultSampler(pairs, shuffle=False):
    metric.process(None, [dict(zip(("record", "result"), pairs[index]))])
print(json.dumps(metric.evaluate(len(pairs))))
torch.distributed.destroy_process_group()
"""


def test_two_ranks_with_a_padded_sample_equal_one_process(tmp_path):
    pairs, alone, out = list(make_pairs(tmp_path)), tmp_path / "alone", tmp_path / "out"
    expected = score_results(pairs, PODS, alone, title="Test score")
    (tmp_path / "pairs").write_bytes(pickle.dumps(pairs))
    assert list(map(json.loads, run_ranks(RANK, tmp_path / "pairs", out))) == [expected] * 2
    assert (out / "report.html").read_bytes() == (alone / "report.html").read_bytes()
    coco = COCO(out / "found.json")
    assert (len(coco.imgs), len(coco.anns), len(list((out / "shown").iterdir()))) == (3, 6, 3)
    assert [path.name for path in out.glob(".*")] == [".sam_peft"]
