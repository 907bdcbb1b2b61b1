"""What makes a run the same run, so that resuming never joins two different ones."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from mmengine.runner import Runner

# Where files lie and how they are loaded changes nothing; the images chosen have their own digest.
_INCIDENTAL = {"data_root", "labels", "task", "shots", "max_shots", "seed"}
_INCIDENTAL |= {"num_workers", "persistent_workers", "pin_memory"}


@dataclass
class RunIdentity:
    """`parts` has a digest for each thing that decides the weights; `steps` is the run's length."""

    parts: dict[str, str]
    steps: int

    def conflict(self, earlier: "RunIdentity") -> str | None:
        """Why this run cannot go on from `earlier`. It may be longer."""
        if changed := [name for name, one in self.parts.items() if earlier.parts.get(name) != one]:
            return f"this run differs in its {' and '.join(changed)}"
        if self.steps < earlier.steps:
            return f"it has {earlier.steps} steps and this run only {self.steps}"
        return None


def identify(runner: Runner) -> RunIdentity:
    config, buffers = runner.cfg.to_dict(), runner.model.named_buffers()
    parts = {
        "seed": config.get("randomness", {}).get("seed"),
        "shots": config.get("train_dataloader", {}).get("dataset", {}).get("shots"),
        "training images or labels": contents(runner.train_dataloader.dataset),
        "base weights": [one.tolist() for name, one in buffers if name.endswith("identity")],
        "model config": _essentials(config.get("model")),
        "data pipeline": _essentials(config.get("train_dataloader")),
        "optimiser": [config.get("optim_wrapper"), config.get("param_scheduler")],
    }
    texts = {name: json.dumps(part, sort_keys=True, default=str) for name, part in parts.items()}
    digests = {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}
    return RunIdentity(digests, runner.max_iters)


def _essentials(config: Any) -> Any:
    """`config` less what is incidental. Base weights count by their digest, not their path."""
    if isinstance(config, Mapping):
        return {
            str(key): _essentials(value)
            for key, value in config.items()
            if key not in _INCIDENTAL and not (key == "weights" and isinstance(value, str))
        }
    return [_essentials(one) for one in config] if isinstance(config, list | tuple) else config


def contents(dataset: Any) -> str:
    """A digest of the images and labels; of another library's data set, only its length."""
    digest = hashlib.sha256(str(len(dataset)).encode())
    for record in getattr(dataset, "records", ()):
        digest.update(record.path.read_bytes())
        labelled = [(instance.label, instance.mask) for instance in record.instances]
        for label, mask in labelled + [(-1, mask) for mask in record.ignore]:
            digest.update(np.array([label, *mask.box], "<i8").tobytes())
            digest.update(np.packbits(mask.crop).tobytes())
    return digest.hexdigest()
