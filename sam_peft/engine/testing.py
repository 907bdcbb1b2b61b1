"""MMEngine's test loop, on a checkpoint or an adapter file."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process

from sam_peft.datasets.few_shot import SYNTHETIC_NOTE
from sam_peft.engine.adapter_file import read_adapter
from sam_peft.engine.configs import Options, is_ours, load_config, own_datasets, resolve_weights
from sam_peft.engine.flags import (
    Outputs,
    draw_predictions,
    listed_metrics,
    save_predictions,
    use_tta,
)
from sam_peft.engine.runner import build_runner
from sam_peft.errors import UserError
from sam_peft.evaluation.scoring import REPORTED, write_metrics

PERHAPS_SEEN = "If the model was trained on these images, this is a training score, and too high."


def run_test(
    name: str | Path,
    checkpoint: str | Path,
    options: Options,
    outputs: Outputs | None = None,
    tta: bool = False,
) -> dict[str, float]:
    """Run the test loop of the config `name`. An adapter file brings its own model config."""
    config, outputs = load_config(name, options), outputs or Outputs()
    config.load_from, config.resume = str(checkpoint), False
    if config.get("test_dataloader") is None:
        raise UserError(f"{config.filename}: it has no test_dataloader.")
    ours = is_ours(config.model)
    if ours and Path(checkpoint).suffix == ".safetensors":
        config.model = read_adapter(checkpoint).config
        own = {key: value for key, value in options.cfg_options.items() if key.startswith("model.")}
        config.merge_from_dict(own)
        if options.weights:
            config.model.backbone.weights = resolve_weights(options.weights)
    dataset = dict(own_datasets(config)).get("test")
    reported = None
    if ours and dataset is not None:
        reported = _report(config, dataset, outputs)
        outputs = replace(outputs, out=None, show_dir=None)
    if outputs.out:
        save_predictions(config, outputs.out)
    if outputs.show or outputs.show_dir:
        draw_predictions(config, outputs)
    if tta:
        use_tta(config)
    metrics = build_runner(config).test()
    if reported and is_main_process():  # the config's other metrics join the report's own
        write_metrics(reported, metrics)
    return metrics


def _report(config: Config, dataset: dict[str, Any], outputs: Outputs) -> Path:
    """Put the metric that writes the report in the place of those it holds. Returns its folder."""
    dataset["legend"] = config.model.legend
    report: dict[str, Any] = {
        "type": "sam_peft.ReportMetric",
        "title": "Score",
        "notes": [PERHAPS_SEEN] if dataset.get("data_root") else [SYNTHETIC_NOTE],
        "out_dir": str(Path(config.work_dir, "test")),
    }
    held, others = {metric.__name__ for metric in REPORTED}, []
    for metric in listed_metrics(config):
        kind = str(metric["type"]).removeprefix("sam_peft.")
        if kind == "ReportMetric":
            report |= metric
        elif kind == "EpisodeMetric":
            report["episodes"] = {key: value for key, value in metric.items() if key == "size"}
        elif kind not in held:
            others.append(metric)
    asked = {"out_file": outputs.out, "show_dir": outputs.show_dir}
    config.test_evaluator = [report | {key: one for key, one in asked.items() if one}, *others]
    return Path(report["out_dir"])
