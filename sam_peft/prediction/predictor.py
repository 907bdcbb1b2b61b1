"""A trained model, ready to be called on images."""

import hashlib
import json
import logging
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from mmengine.device import get_device

from sam_peft.datasets.episodes import EpisodeDataset
from sam_peft.datasets.scale import check_scale
from sam_peft.engine.adapter_file import build_model, read_adapter
from sam_peft.engine.identity import contents
from sam_peft.errors import UserError
from sam_peft.formats.images import read_image
from sam_peft.formats.records import Record
from sam_peft.inference.result import Result
from sam_peft.models.sam.precision import check_precision
from sam_peft.models.segmentors.tavp import TAVP

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

# A new support set keeps the trained working scale unless its own is further off than this.
_SCALE_OCTAVES = 2


def _default_device() -> str:
    """The processes of torchrun take a machine's GPUs in turn."""
    if get_device() == "cuda" and "LOCAL_RANK" in os.environ:
        return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    return get_device()


def _read_support(folder: str | Path, crop: int) -> EpisodeDataset:
    try:
        return EpisodeDataset(
            data_root=str(folder), task="regions", views=None, scale={"crop": crop}
        )
    except UserError as error:
        problem, choice, _ = str(error).partition("Choose one: --labels")
        advice = "As the support, give the file or subfolder of one labelling." if choice else ""
        raise UserError(problem + advice) from error


class Predictor:
    """What `sam_peft.load` returns. `module` is the torch model."""

    def __init__(
        self,
        path: str | Path,
        weights: str | None = None,
        device: str | None = None,
        support: str | Path | None = None,
        cnn_weights: str | None = None,
        precision: str | None = None,
        support_scale: float | None = None,
    ) -> None:
        adapter = read_adapter(path)
        backbone = {"weights": str(weights)} if weights else {}
        if precision not in (None, adapter.config.get("precision", "auto")):
            adapter.config["precision"] = check_precision(precision)
        self.identity = adapter.identity()
        if cnn_weights and "cnn" in adapter.config:
            adapter.config["cnn"]["weights"] = str(cnn_weights)
        self.module = build_model(adapter, **backbone).to(device or _default_device())
        self.legend, self.notes = self.module.legend, adapter.notes
        self.levels = self.module.sample_levels
        self._path, self._as_trained = path, (self.identity, self.notes, self.module.scale)
        self.support_records: list[Record] = []
        if support is not None:
            self.use_support(support, support_scale)

    def use_support(self, folder: str | Path, scale: float | None = None) -> None:
        """From now on segment the classes that are labelled in `folder`. It is encoded once.

        `scale` resizes its images, as it does the image of a call.
        """
        if not isinstance(self.module, TAVP):
            raise UserError(f"{self._path}: --support needs a model trained with --config cdtap.")
        check_scale(scale)
        identity, notes, working = self._as_trained
        shown = _read_support(folder, self.module.tiling.size)
        for note in shown.data.notes:
            log.info("Support: %s", note)
        shape = shown.records[0].shape
        octaves = np.log2(shown.scale.zoom(shape) / working.zoom(shape)).mean()
        if scale is None and abs(octaves) > _SCALE_OCTAVES:
            # A support that is this small is a cut, whose frame says nothing of the queries'.
            working = replace(shown.scale, side=0) if octaves > 0 else shown.scale
            log.info("The support is far from the trained working scale, so its own is used.")
        self.module.use_support(shown.support_images(), shown.legend, working, scale)
        self.levels = shown.levels
        self.legend, names = shown.legend, set().union(*shown.supports)
        self.support_records = [record for record in shown.records if record.name in names]
        self.notes = [*notes, f"The classes are those of the support set {Path(folder).name}."]
        for name, images in zip(self.legend.classes, shown.showing, strict=True):
            if not len(images):
                self.notes.append(f"No support image shows {name}, so it is never found.")
                log.warning("%s", self.notes[-1])
        both = json.dumps([identity, asdict(self.legend), contents(shown), scale and float(scale)])
        self.identity = hashlib.sha256(both.encode()).hexdigest()

    def __call__(
        self, image: "str | Path | np.ndarray | Image", scale: float | None = None
    ) -> Result:
        """Segment a path, an RGB array or a PIL image.

        `scale` resizes it first: 0.5 suits a photo with twice the training photos' resolution.
        """
        return self.module.segment(read_image(image, self.levels), scale)
