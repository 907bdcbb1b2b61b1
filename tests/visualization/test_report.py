import base64
import html
import io
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from sam_peft.evaluation.scoring import score_results
from sam_peft.formats.records import Legend
from sam_peft.prediction.batch import predict_images
from sam_peft.visualization import panel
from sam_peft.visualization.report import Report, write_report
from tests.drawn_results import FRUIT, PODS, Threshold, box, photograph, record_of, result_of, row

PROBE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const listed = () => all("#list tbody tr").filter((row) => !row.hidden)
  .map((row) => [...row.cells].map((cell) => cell.textContent));
const boxes = (layer) => all(`#stage g.${layer} path`).map((path) => path.getBBox())
  .map((b) => [b.x, b.y, b.width + 1, b.height + 1]);
(async () => {
  const seen = {};
  STEPS
  document.body.textContent = JSON.stringify(seen);
})().catch((error) => (document.body.textContent = JSON.stringify({error: String(error)})));
</script>"""


@pytest.fixture
def browse(tmp_path):
    """Open a copy of a report, away from its folder, and run steps that fill `seen`."""
    names = "chromium", "chromium-browser", "google-chrome"
    browser = next(filter(None, map(shutil.which, names)), None)
    if not browser:
        pytest.skip("Chromium is not on PATH")

    def run(report, steps):
        page = tmp_path / "probed.html"
        page.write_bytes(report.read_bytes() + PROBE.replace("STEPS", steps).encode())
        offline = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
        command = [browser, "--headless", "--no-sandbox", "--disable-gpu", *offline]
        command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
        dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
        return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))

    return run


def test_a_scored_report_shows_the_worst_first_and_can_be_explored(tmp_path, browse):
    hit, miss, stray = box(10, 10, 20, 10), box(60, 20, 10, 30), box(100, 80, 12, 14)
    cases = {"good": ([hit], [hit]), "bad": ([hit, miss], [hit, stray]), "fair": ([], [stray])}
    pairs = [
        (record_of(truths, path=photograph(tmp_path / f"{name}.png", truths)), result_of(found))
        for name, (truths, found) in cases.items()
    ]
    score_results(pairs, PODS, tmp_path / "out", title="Test score")
    steps = """
      seen.rows = listed();
      seen.marks = ["correct", "missed", "false"].map(boxes);
      seen.photo = byId("photo").getAttribute("href").split(",")[1];
      const width = () => all("g.missed path")[0].getBoundingClientRect().width;
      const before = width();
      byId("in").click();
      seen.zoomed = width() > 1.5 * before;
      all("input[value=missed]")[0].click();
      seen.hidden = width() === 0;
      byId("next").click();
      seen.next = byId("name").textContent;
      all("#charts a")[2].dispatchEvent(new MouseEvent("click", {bubbles: true, cancelable: true}));
      seen.point = byId("name").textContent;
      all("#list th")[1].click();
      seen.sorted = listed().map((row) => row[1]);
      byId("search").value = "GOO";
      byId("search").dispatchEvent(new Event("input"));
      seen.filtered = listed().length;
      seen.fit = byId("charts").textContent.includes("fit: y = 0.50 x + 0.8");
    """
    seen = browse(tmp_path / "out" / "report.html", steps)
    photo = Image.open(io.BytesIO(base64.b64decode(seen.pop("photo"))))
    assert photo.getpixel((65, 35))[0] > 200
    assert seen == {
        "rows": [["bad.png", *"2211"], ["fair.png", *"0101"], ["good.png", *"1100"]],
        "marks": [[[10, 10, 20, 10]], [[60, 20, 10, 30]], [[100, 80, 12, 14]]],
        "zoomed": True,
        "hidden": True,
        "next": "fair.png",
        "point": "good.png",
        "sorted": list("210"),
        "filtered": 1,
        "fit": True,
    }


def test_region_errors_are_marked_outside_ignored_pixels(tmp_path, browse):
    legend, truth = Legend("regions", ("lung",), (255,)), [box(0, 0, 80, 120)]
    record = record_of(truth, [box(96, 0, 64, 120)], path=photograph(tmp_path / "a.png", truth))
    pair = record, result_of([box(32, 0, 128, 120)], legend)
    score_results([pair], legend, tmp_path / "out", title="Test score")
    steps = 'seen.rows = listed(); seen.marks = ["correct", "missed", "false"].map(boxes);'
    assert browse(tmp_path / "out" / "report.html", steps) == {
        "rows": [["a.png", "50.0", "40.0", "20.0", "10.0"]],
        "marks": [[[32, 0, 48, 120]], [[0, 0, 32, 120]], [[80, 0, 16, 120]]],
    }


def test_small_regions_do_not_read_as_zero(tmp_path):
    legend, truth = Legend("regions", ("lesion",), (255,)), [box(0, 0, 2, 2)]
    pair = record_of(truth, path=photograph(tmp_path / "a.png", truth)), result_of([], legend)
    score_results([pair], legend, tmp_path / "out", title="Test score")
    assert ">0.021</td>" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_classes_keep_their_fit_where_every_image_has_the_same_total(tmp_path):
    pairs = []
    for ripe in range(1, 5):
        fruit = row(ripe) + row(5, label=1)[ripe:]
        path = photograph(tmp_path / f"{ripe}.png", fruit)
        pairs.append((record_of(fruit, path=path), result_of(fruit, FRUIT)))
    metrics = score_results(pairs, FRUIT, tmp_path / "out", title="Test score")
    assert "count/slope" not in metrics
    assert "<th>slope</th>" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_an_object_inside_another_lies_on_top(tmp_path, browse):
    found = [box(20, 20, 6, 6, score=0.9), box(10, 10, 60, 40, score=0.8)]
    pair = record_of(found, path=photograph(tmp_path / "a.png", found)), result_of(found)
    score_results([pair], PODS, tmp_path / "out", title="Test score")
    seen = browse(tmp_path / "out" / "report.html", 'seen.drawn = boxes("correct");')
    assert seen["drawn"] == [[10, 10, 60, 40], [20, 20, 6, 6]]


@pytest.mark.parametrize("images", [1, 2])
def test_counts_get_a_histogram_from_two_images_on(tmp_path, images):
    photos = [photograph(tmp_path / f"{i}.png", [box(5, 5, 10, 10)]) for i in range(images)]
    predict_images(Threshold(Legend("objects", ("pod",))), photos, tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "Area of pod" in page
    assert ("Count of pod" in page) == (images > 1)


def test_names_stay_text(tmp_path, browse):
    name, odd = '<b>"{{x}}#é.png', "</script><b>$x^$ 豆"
    photo = photograph(tmp_path / name, [box(5, 5, 10, 10)])
    predict_images(Threshold(Legend("objects", (odd,)), notes=(odd,)), [photo], tmp_path / "out")
    steps = """
      all("#stage path")[0].onpointerenter();
      seen.texts = ["#name", ".note", "#detail"].map((each) => all(each)[0].textContent);
      seen.chart = byId("charts").textContent.includes(settings.classes[0]);
      seen.link = decodeURIComponent(byId("overlay").pathname).split("/").slice(-2);
      seen.bold = all("b").length;
    """
    assert browse(tmp_path / "out" / "report.html", steps) == {
        "texts": [name, odd, f"{odd} 1, score 0.9, 100 px²"],
        "chart": True,
        "link": ["overlays", name.replace(".png", ".jpg")],
        "bold": 0,
    }


def test_a_thousand_images_share_the_pixels_and_one_is_drawn(tmp_path, browse, monkeypatch):
    monkeypatch.setattr(panel, "FEWEST_PIXELS", 1)
    monkeypatch.setattr(panel, "REPORT_PIXELS", 1000 * 60 * 80)
    one = panel.Panel.of("a.png", np.zeros((120, 160, 3), np.uint8))
    one.draw("found", [box(5, 5, 10, 10)])
    one.found = [[100]]
    one.save(tmp_path / "panel")
    write_report(tmp_path / "report.html", Report("Many", PODS), [tmp_path / "panel"] * 1000)
    steps = """
      all("#list tbody tr")[999].click();
      seen.counts = [listed().length, all("image, img").length, all("#stage path").length];
      seen.photo = byId("photo").getAttribute("href").split(",")[1];
    """
    seen = browse(tmp_path / "report.html", steps)
    assert seen["counts"] == [1000, 1, 1]
    assert Image.open(io.BytesIO(base64.b64decode(seen["photo"]))).size == (80, 60)
