"""What a training run does beside its steps."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import get_rank, master_only
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from sam_peft.engine.adapter_file import FILE_NAME, write_adapter
from sam_peft.errors import UserError
from sam_peft.progress import progress_bar
from sam_peft.registry import HOOKS


def unwrapped(runner: Runner) -> Any:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


@HOOKS.register_module()
class AdapterHook(Hook):
    """Gives the model its working scale, stops a run that diverges, and writes the adapter file."""

    priority = "HIGH"

    def before_train(self, runner: Runner) -> None:
        dataset = runner.train_dataloader.dataset
        unwrapped(runner).prepare(dataset)
        for note in [*dataset.data.notes, *dataset.notes]:
            runner.logger.info(note)
        scale = dataset.scale
        runner.logger.info(
            f"Training on {len(dataset.records)} images: {dataset.legend.task} of "
            f"{', '.join(dataset.legend.classes)}, typically {scale.size:.0f} px across. Images are "
            + (
                f"resized to {scale.side:.0f} px."
                if scale.side
                else f"scaled by {scale.factor:.2f}."
            )
        )

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        # Dropout and the choice of prompts then depend on the step alone, as resuming needs.
        torch.manual_seed(hash((runner.seed, runner.iter, get_rank())))

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not math.isfinite(outputs["loss"].item()):
            raise UserError(
                f"Training diverged: the loss at step {runner.iter + 1} is not a finite number, "
                "so no model was written. Lower the learning rates."
            )

    @master_only
    def after_train(self, runner: Runner) -> None:
        model, notes = unwrapped(runner), runner.train_dataloader.dataset.notes
        if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
            raise UserError("Training diverged in its last step. Lower the learning rates.")
        write_adapter(Path(runner.work_dir) / FILE_NAME, model, runner.cfg.model.to_dict(), notes)


@HOOKS.register_module()
class ProgressHook(Hook):
    """Shows the step, the loss and the time left."""

    @master_only
    def before_train(self, runner: Runner) -> None:
        self._open = ExitStack()
        bar = progress_bar("Training", runner.max_iters, runner.iter)
        self._advance, self._loss = self._open.enter_context(bar), 0.0

    @master_only
    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        loss = outputs["loss"].item()
        self._loss = 0.95 * (self._loss or loss) + 0.05 * loss
        self._advance(f"loss {self._loss:.2f}")

    @master_only
    def after_train_epoch(self, runner: Runner) -> None:
        if runner.iter >= runner.max_iters:
            self._open.close()
