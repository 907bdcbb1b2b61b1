"""What every model shares: its legend, working scale, precision and adapter-only state."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseModel
from torch import Tensor

from sam_peft.datasets.scale import WorkingScale
from sam_peft.errors import UserError
from sam_peft.formats.images import read_image
from sam_peft.formats.levels import Levels
from sam_peft.formats.records import Record, legend_from
from sam_peft.inference.result import Result
from sam_peft.inference.tiling import Tiling
from sam_peft.models.sam.frozen import leave_out_frozen
from sam_peft.models.sam.graphs import allow_graphs
from sam_peft.models.sam.precision import autocast
from sam_peft.models.segmentors.preprocessor import SAMPreprocessor
from sam_peft.models.segmentors.samples import fill_sample
from sam_peft.registry import build_part

_CUDA_BATCH_PIXELS = 32 * 224**2
_STORED = "factor", "side", "size", "smallest", "largest", "frame"  # in `working_scale`


class Segmentor(BaseModel):
    """A model on the frozen SAM. Subclasses give `loss` and `_segment`.

    The base weights are loaded when the model is built, and are no part of its `state_dict`.

    Args:
        backbone: The config of a `SAMBackbone`.
        legend: The fields of a `Legend`; training fills them in from the data.
        tiling: The fields of a `Tiling`.
        precision: `auto`, `float32`, `bfloat16` or `int8`; see `autocast`.
        cuda_graphs: Whether a GPU may replay recorded passes; see `replayed`.
        pretrained, train_cfg: Unused; mmseg's `init_model` passes them to every model.
    """

    data_preprocessor: SAMPreprocessor
    working_scale: Tensor
    size_spread: Tensor
    deep_levels: Tensor
    base_identity: Tensor

    def __init__(
        self,
        backbone: dict[str, Any],
        legend: dict[str, Any],
        tiling: dict[str, Any] | None = None,
        precision: str = "auto",
        data_preprocessor: dict[str, Any] | None = None,
        pretrained: None = None,
        train_cfg: None = None,
        cuda_graphs: bool = False,
    ) -> None:
        super().__init__(build_part(data_preprocessor or {"type": "SAMPreprocessor"}))
        self.backbone = build_part(backbone)
        self.legend = legend_from(legend)
        self._tiling, self.precision = Tiling(**tiling or {}), precision
        self.cuda_graphs = cuda_graphs
        self.register_buffer("working_scale", torch.zeros(len(_STORED)))
        self.register_buffer("size_spread", torch.zeros(()))
        self.register_buffer("deep_levels", torch.zeros(len(Levels._fields)))
        self.keep_scale(WorkingScale())
        leave_out_frozen(self, self.backbone.weights)

    @property
    def tiling(self) -> Tiling:
        """A CPU is fastest on several batches that fit its cache; a GPU on one large one."""
        if self.working_scale.is_cpu:
            return self._tiling
        many = _CUDA_BATCH_PIXELS // self._tiling.size**2 if self.working_scale.is_cuda else 1
        return replace(self._tiling, batch=max(many, self._tiling.batch), workers=1)

    @property
    def scale(self) -> WorkingScale:
        return replace(WorkingScale(*self.working_scale.tolist()), spread=self.size_spread.item())

    @property
    def sample_levels(self) -> Levels | None:
        """Those of the training images, if they had more than 8 bits."""
        return Levels(*self.deep_levels.tolist()) if self.deep_levels.any() else None

    def keep_scale(self, scale: WorkingScale) -> None:
        self.working_scale.copy_(torch.tensor([getattr(scale, name) for name in _STORED]))
        self.size_spread.fill_(scale.spread)

    def _load_from_state_dict(self, state: dict, prefix: str, *arguments: Any) -> None:
        state.setdefault(f"{prefix}size_spread", torch.zeros(()))  # optional in format 1
        state.setdefault(f"{prefix}deep_levels", torch.zeros(len(Levels._fields)))
        super()._load_from_state_dict(state, prefix, *arguments)

    def init_weights(self) -> None:
        """Nothing to do: every part is initialised or loaded when it is built."""

    def prepare(self, dataset: Any) -> None:
        """Take what the model keeps of its training set. Called once, before the first step."""
        theirs = dataset.legend
        if (theirs.task, len(theirs.classes)) != (self.legend.task, len(self.legend.classes)):
            raise UserError(
                f"The data has {theirs.task} of {', '.join(theirs.classes)}, but model.legend in "
                f"the config says {self.legend.task} of {', '.join(self.legend.classes)}."
            )
        self.legend = theirs
        self.keep_scale(dataset.scale)
        self.deep_levels.copy_(torch.tensor(dataset.levels or 0))

    def calibrate(self, examples: Iterable[tuple[np.ndarray, Record]]) -> list[Result]:
        """Set thresholds from training images (RGB) and their labels, after the last step.

        Returns the model's results for them, if that took any.
        """
        return []

    def autocast(self) -> AbstractContextManager:
        return autocast(self.working_scale.device, self.precision)

    @contextmanager
    def at_speed(self) -> Iterator[None]:
        """Round training and predicting: the model's precision and, on a GPU, its graphs."""
        with self.autocast(), allow_graphs(self.cuda_graphs and self.working_scale.is_cuda):
            yield

    def loss(self, pixels: Tensor, samples: Sequence[Any]) -> dict[str, Tensor]:
        """The losses of normalised crops (B, 3, H, W)."""
        raise NotImplementedError

    def _segment(self, image: np.ndarray, scale: float | None) -> Result:
        raise NotImplementedError

    @torch.no_grad()
    def segment(self, image: np.ndarray, scale: float | None = None) -> Result:
        """What an RGB uint8 image holds. `scale` resizes it on top of the working scale."""
        with self.at_speed():
            return self._segment(image, scale)

    def forward(  # type: ignore[override]
        self, inputs: Sequence[Tensor], data_samples: Sequence[Any], mode: str = "predict"
    ) -> Any:
        if mode == "loss":
            with self.at_speed():
                pixels = self.data_preprocessor.normalise(torch.stack(list(inputs)))
                return self.loss(pixels, data_samples)
        if mode != "predict":
            raise ValueError(f"The modes are loss and predict, not {mode}.")
        for image, sample in zip(inputs, data_samples, strict=True):
            if "deep" in sample:
                rgb = read_image(sample.pop("deep"), self.sample_levels)
            else:
                rgb = image.movedim(0, 2).contiguous().cpu().numpy()
            fill_sample(sample, self.segment(rgb))
        return data_samples

    def resized(self, image: np.ndarray, scale: float | None) -> np.ndarray:
        """`image` at the working scale times `scale`, ready for `tiling.blend`."""
        return self.tiling.resize(image, self.scale.shape(image.shape, scale))
