"""`sam-peft evaluate`: scoring a saved model on labelled images."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from sam_peft.datasets.few_shot import FewShotDataset, unseen
from sam_peft.engine.testing import PERHAPS_SEEN
from sam_peft.engine.training import headline, predictions
from sam_peft.evaluation.scoring import score_results
from sam_peft.prediction.batch import Model
from sam_peft.prediction.ledger import Ledger

log = logging.getLogger(__name__)


def evaluate(
    model: Model,
    data: str | Path,
    out: str | Path,
    labels: str | list[str] | None = None,
    scale: float | None = None,
) -> dict[str, float]:
    """Score `model` on the held-out split of `data`, or on all of a folder without splits."""
    out, files = Path(out), ("metrics.json", "report.html")
    ledger = Ledger(out, out / ".sam_peft" / "evaluation")
    ledger.check(out / name for name in files)
    dataset = FewShotDataset(str(data), split="test", labels=labels, legend=asdict(model.legend))
    for note in dataset.data.notes:
        log.info(note)
    which = f"the {dataset.split} split" if len(dataset.data.splits) > 1 else "all images"
    notes = [*model.notes, *dataset.notes, f"Scored on {which} of {Path(data).resolve().name}."]
    records = dataset.records
    seen = {
        "support": getattr(model, "support_records", None),
        "training": dataset.split != "train" and dataset.data.splits.get("train"),
    }
    for kind, shown in seen.items():
        if not shown:
            continue
        new, left_out = unseen(records, shown, kind)
        records = new or records
        flattered = (
            f"All are copies of {kind} images: if the model saw them, its score is too high."
        )
        for note in left_out if new else [flattered]:
            log.warning(note)
            notes.append(note)
    if dataset.split == "train":
        notes.append(PERHAPS_SEEN)
    pairs = predictions(lambda image: model(image, scale=scale), records, model.levels)
    with TemporaryDirectory() as drafts:
        metrics = score_results(pairs, model.legend, Path(drafts), title="Evaluation", notes=notes)
        for name in files:
            with ledger.writing(out / name) as draft:
                shutil.copyfile(Path(drafts, name), draft)
    log.info("%s", headline(metrics))
    log.info("Report: %s", Path(out, "report.html"))
    return metrics
