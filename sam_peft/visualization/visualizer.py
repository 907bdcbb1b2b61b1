"""Overlays for the `--show` and `--show-dir` of OpenMMLab's tools, and for `DetInferencer`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.hooks import Hook
from mmengine.visualization import Visualizer

from sam_peft.formats.images import read_image
from sam_peft.formats.records import Record
from sam_peft.registry import HOOKS, VISUALIZERS
from sam_peft.visualization.overlay import draw_overlay, write_overlay


@VISUALIZERS.register_module()
class OverlayVisualizer(Visualizer):
    """Draws what a model of ours found, into `out_file` or else for the back ends."""

    def add_datasample(  # type: ignore[override]
        self,
        name: str,
        image: np.ndarray,
        data_sample: Any,
        show: bool = False,
        wait_time: float = 0,
        out_file: str | None = None,
        step: int = 0,
        pred_score_thr: float = 0,
        **unused: Any,
    ) -> None:
        result = data_sample.result
        instances = [one for one in result.instances if one.score > pred_score_thr]
        found = Record(Path(name), name, result.shape, instances)
        drawn = draw_overlay(image, found, result.legend)
        self.set_image(drawn)
        if show:
            self.show(drawn, name, wait_time)
        if out_file:
            write_overlay(out_file, image, found, result.legend)
        else:
            self.add_image(name, drawn, step)


@HOOKS.register_module()
class OverlayHook(Hook):
    """With `draw`, hands each test image and its prediction to the runner's visualiser."""

    def __init__(
        self,
        draw: bool = False,
        show: bool = False,
        wait_time: float = 0,
        test_out_dir: str | None = None,
    ) -> None:
        self.draw, self.show, self.wait_time, self.folder = draw, show, wait_time, test_out_dir

    def after_test_iter(
        self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Sequence | None = None
    ) -> None:
        for sample in outputs if self.draw and outputs else ():
            name = f"{batch_idx}_{Path(sample.img_path).stem}"
            runner.visualizer.add_datasample(
                name,
                read_image(sample.img_path),
                sample,
                show=self.show,
                wait_time=self.wait_time,
                out_file=self.folder and str(Path(self.folder, f"{name}.jpg")),
            )
