"""`sam-peft evaluate`: scoring a saved model on labelled images."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from sam_peft.datasets.few_shot import FewShotDataset
from sam_peft.engine.testing import fair_records
from sam_peft.engine.training import headline, predictions
from sam_peft.evaluation.scoring import score_results
from sam_peft.formats.ledger import Ledger
from sam_peft.prediction.batch import Model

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
    ledger = Ledger(out, "evaluation")
    ledger.check(out / name for name in files)
    dataset = FewShotDataset(str(data), split="test", labels=labels, legend=asdict(model.legend))
    for note in dataset.data.notes:
        log.info(note)
    which = f"the {dataset.split} split" if len(dataset.data.splits) > 1 else "all images"
    notes = [*model.notes, *dataset.notes, f"Scored on {which} of {Path(data).resolve().name}."]
    records, caveats = fair_records(dataset, getattr(model, "support_records", ()))
    notes += caveats
    pairs = predictions(lambda image: model(image, scale=scale), records, model.levels)
    with TemporaryDirectory() as drafts:
        metrics = score_results(pairs, model.legend, Path(drafts), title="Evaluation", notes=notes)
        for name in files:
            with ledger.writing(out / name) as draft:
                shutil.copyfile(Path(drafts, name), draft)
    log.info("%s", headline(metrics))
    log.info("Report: %s", Path(out, "report.html"))
    return metrics
