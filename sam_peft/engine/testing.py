"""Scoring a trained model on labelled images."""

import logging
from dataclasses import asdict
from pathlib import Path

from sam_peft.datasets.few_shot import SYNTHETIC_NOTE, FewShotDataset
from sam_peft.engine.adapter_file import read_adapter
from sam_peft.engine.configs import Options, is_ours, load_config, own_datasets, resolve_weights
from sam_peft.engine.runner import build_runner
from sam_peft.engine.training import headline, predictions
from sam_peft.evaluation.scoring import REPORTED, score_results
from sam_peft.inference.predictor import Predictor

log = logging.getLogger(__name__)


def run_test(
    name: str | Path,
    checkpoint: str | Path,
    options: Options,
    out_file: str | None = None,
    show_dir: str | None = None,
) -> dict[str, float]:
    """Run the test loop of the config `name`. An adapter file brings its own model config."""
    config = load_config(name, options)
    config.load_from = str(checkpoint)
    if is_ours(config.model):
        if Path(checkpoint).suffix == ".safetensors":
            config.model = read_adapter(checkpoint).config
            config.merge_from_dict(options.cfg_options)
            if options.weights:
                config.model.backbone.weights = resolve_weights(options.weights)
        dataset = dict(own_datasets(config)).get("test")
        if dataset is not None:
            dataset["legend"] = config.model.legend
            report = {
                "type": "sam_peft.ReportMetric",
                "title": "Score",
                "notes": [] if dataset.get("data_root") else [SYNTHETIC_NOTE],
                "out_dir": str(Path(config.work_dir, "test")),
                "out_file": out_file,
                "show_dir": show_dir,
            }
            metrics = config.test_evaluator
            metrics = metrics if isinstance(metrics, list) else [metrics]
            reported = {metric.__name__ for metric in REPORTED}
            config.test_evaluator = [report, *(m for m in metrics if m["type"] not in reported)]
    return build_runner(config).test()


def evaluate(
    model: Predictor, data: str | Path, out: str | Path, labels: str | None = None
) -> dict[str, float]:
    """Score `model` on the held-out split of `data`, or on all of a folder without splits."""
    dataset = FewShotDataset(str(data), split="test", labels=labels, legend=asdict(model.legend))
    for note in dataset.data.notes:
        log.info(note)
    which = f"the {dataset.split} split" if len(dataset.data.splits) > 1 else "all images"
    notes = [*model.notes, f"Scored on {which} of {Path(data).resolve().name}."]
    pairs = predictions(model.module, dataset.records)
    metrics = score_results(pairs, model.legend, Path(out), title="Evaluation", notes=notes)
    log.info("%s", headline(metrics))
    log.info("Report: %s", Path(out, "report.html"))
    return metrics
