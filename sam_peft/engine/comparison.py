"""Training and scoring methods at several shots and seeds, as one job that can be continued."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from mmengine.config import Config
from mmengine.device import get_device

from sam_peft.datasets.few_shot import FewShotDataset, check_shots, unseen
from sam_peft.engine.adapter_file import build_model, read_adapter
from sam_peft.engine.configs import DEFAULT_CONFIG, Options, find_config, is_ours, load_config
from sam_peft.engine.identity import contents
from sam_peft.engine.training import train
from sam_peft.engine.work_folder import POINTER
from sam_peft.errors import UserError
from sam_peft.evaluation.cost import measure_cost
from sam_peft.formats.atomic import write_text
from sam_peft.formats.images import read_image
from sam_peft.formats.records import Record
from sam_peft.patches import config_folder
from sam_peft.visualization.comparison import Run, write_comparison

log = logging.getLogger(__name__)

# The rows of the DSGA paper's Tables I and II.
METHODS = {
    "original_sam": "Original SAM",
    "decoder_only": "Decoder only",
    "ba": "BA",
    "lora": "LoRA",
    "vpt_s": "VPT-S",
    "vpt_d": "VPT-D",
    "ba_dsga": "BA & DSGA",
    "ba_lora": "BA & LoRA",
    "bdl": "BDL",
    "blv_s": "BLV-S",
    "blv_d": "BLV-D",
    "dsga": "DSGA",
    "dsga_lora": "DSGA & LoRA",
}
FINISHED = "finished.json"
_DECISIVE = (
    "model",
    "load_from",
    "train_dataloader",
    "train_cfg",
    "optim_wrapper",
    "param_scheduler",
)


def method_config(method: str, paper: bool) -> Path:
    """A method of the tables on the default or the published recipe; or any other config."""
    if method not in METHODS:
        return find_config(method)
    if method == DEFAULT_CONFIG and not paper:
        return config_folder() / f"{method}.py"
    return config_folder() / ("paper" if paper else "methods") / f"{method}.py"


def compare(
    options: Options,
    methods: Sequence[str],
    shots: Sequence[int],
    seeds: Sequence[int],
    paper: bool = False,
) -> list[Run]:
    """Do every run that `options.work_dir` lacks, rewriting its tables and plot after each."""
    folder, shots, seeds = Path(str(options.work_dir)), sorted(set(shots)), sorted(set(seeds))
    paths = {method: method_config(method, paper) for method in methods}
    if len({path.stem for path in paths.values()}) < len(paths):
        raise UserError("--methods: two configs have the same file name, which names their rows.")
    training, test = _splits(options, shots)
    images = contents(training) + contents(test)

    # A method that finds nothing has a score of zero, which belongs in the table.
    shared = replace(
        options, cfg_options={"quiet": True, "must_learn": False} | options.cfg_options
    )
    jobs = []
    for seed, count, (method, path) in product(seeds, shots, paths.items()):
        work = folder / "runs" / path.stem / f"{count}shot_seed{seed}"
        own = replace(shared, work_dir=work, shots=count, seed=seed)
        settings = _settings(load_config(path, own)) | {"images": images}
        run = Run(METHODS.get(method, path.stem), count, seed, _finished(work, settings))
        jobs.append((run, path, own, settings))

    runs, failures = [run for run, *_ in jobs], []
    for number, (run, path, own, settings) in enumerate(jobs, 1):
        if run.figures:
            continue
        name = f"{run.method}, {run.shots} shots, seed {run.seed}"
        log.info("Run %d of %d: %s", number, len(jobs), name)
        try:
            figures = train(path, own, resume=True)
        except UserError as error:
            failures.append(f"{name}: {error}")
            log.warning("%s", error)
            continue
        work = Path(str(own.work_dir))
        run.figures = figures | _costs(work, test.records[:3])
        write_text(work / FINISHED, json.dumps({"settings": settings, "figures": run.figures}))
        for checkpoint in work / POINTER, *work.glob("*_[0-9]*.pth"):  # thrice the adapter's size
            checkpoint.unlink(missing_ok=True)
        write_comparison(folder, runs)
    if any(run.figures for run in runs):
        write_comparison(folder, runs)
        log.info("Tables: %s", folder / "comparison.md")
    if failures:
        raise UserError(f"{len(failures)} of {len(jobs)} runs failed. The first is {failures[0]}")
    return runs


def _costs(work: Path, images: Sequence[Record]) -> dict[str, float]:
    """Training's time is its steps times the usual step's, from the logs of all its starts."""
    adapter, logs = read_adapter(work), work.glob("*/vis_data/scalars.json")
    lines = [line for path in logs for line in path.read_bytes().splitlines(True)]
    logged = [json.loads(line) for line in lines if line.endswith(b"\n")]  # a kill may cut one
    step = median([entry["time"] for entry in logged if "loss" in entry] or [0])
    model, pixels = build_model(adapter).to(get_device()), [read_image(one.path) for one in images]
    steps = (adapter.run or {}).get("steps", 0)
    return measure_cost(model, pixels) | {"cost/training_seconds": step * steps}


def _splits(options: Options, shots: Sequence[int]) -> tuple[FewShotDataset, FewShotDataset]:
    """The training and the held-out images. Refuses data that cannot serve every run."""
    reading: dict[str, Any] = {"task": options.task, "labels": options.labels}
    training, test = (
        FewShotDataset(str(options.data), split=split, **reading) for split in ("train", "test")
    )
    if test.split == "train":
        raise UserError(f"{options.data}: a comparison needs train/ and test/ or val/ images.")
    if not unseen(test.records, training.records, "training")[0]:
        raise UserError(f"{options.data}: all its {test.split} images are copies of training ones.")
    for count in shots:
        check_shots(count, training.records)
    return training, test


def _settings(config: Config) -> dict[str, str]:
    """What decides a run's figures, beside its images."""
    if not is_ours(config.model):
        raise UserError(f"{config.filename}: a comparison needs a model of sam_peft.")
    if config.launcher != "none":
        raise UserError("A comparison runs in one process, with no launcher.")
    fields = config.to_dict()
    del fields["train_dataloader"]["dataset"]["data_root"]
    return {name: json.dumps(fields.get(name), sort_keys=True, default=str) for name in _DECISIVE}


def _finished(work: Path, settings: dict[str, str]) -> dict[str, float]:
    """The figures of an earlier run with the same settings; none if it did not finish."""
    path = work / FINISHED
    if not path.exists():
        return {}
    try:
        earlier = json.loads(path.read_bytes())
        changed = [
            name for name in settings if earlier["settings"].get(name, "null") != settings[name]
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: damaged. Delete it to have its run scored again.") from error
    if changed:
        raise UserError(
            f"{work}: this finished run had other {' and '.join(changed)} settings. "
            "Repeat the first command's options, or give another --work-dir."
        )
    return earlier["figures"]
