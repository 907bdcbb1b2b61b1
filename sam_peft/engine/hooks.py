"""What a training run does beside its steps."""

import logging
import weakref
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_reduce, get_rank, is_main_process, master_only
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from sam_peft.engine.adapter_file import FILE_NAME, read_adapter, write_adapter
from sam_peft.engine.vetting import config_fault, state_fault
from sam_peft.errors import UserError
from sam_peft.formats.images import read_image
from sam_peft.inference.ranks import Ranks
from sam_peft.plural import counted
from sam_peft.progress import progress_bar
from sam_peft.registry import HOOKS

log = logging.getLogger(__name__)
# The message with the results for the data set's `examples`, if calibration made them.
EXAMPLE_RESULTS = "example_results"


def unwrapped(runner: Runner) -> Any:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def tell(runner: Runner, message: str, level: int = logging.INFO) -> None:
    """Log a line that the user sees in a quiet run too."""
    runner.logger.log(level, message)
    if runner.cfg.get("quiet") and is_main_process():
        log.log(level, "%s", message)


class ClosingHook(Hook):
    """A hook that holds something open. `SafeRunner` closes it on errors too."""

    @cached_property
    def opened(self) -> ExitStack:
        stack = ExitStack()
        weakref.finalize(self, stack.close)  # under another runner, at exit
        return stack

    def close(self) -> None:
        self.opened.close()

    def after_run(self, runner: Runner) -> None:
        self.close()


def close_hooks(runner: Runner) -> None:
    for hook in runner.hooks:
        if isinstance(hook, ClosingHook):
            hook.close()


@HOOKS.register_module()
class AdapterHook(Hook):
    """Gives the model its working scale, stops a run that diverges, and writes the adapter file.

    A model that finds nothing in its training images fails the run if the config has
    `must_learn=True`, and is only warned of otherwise.
    """

    priority = "HIGH"

    def before_train(self, runner: Runner) -> None:
        dataset, self._first_step = runner.train_dataloader.dataset, runner.iter
        model = unwrapped(runner)
        model.prepare(dataset)
        if fault := config_fault(runner.cfg.model.to_dict()) or state_fault(model.state_dict()):
            raise UserError(f"This model's adapter file could not be loaded, because {fault}.")
        for note in [*dataset.data.notes, *dataset.notes]:
            tell(runner, note)
        scale = dataset.scale
        sized = f"resized to {scale.side:.0f} px" if scale.side else f"scaled by {scale.factor:.2f}"
        images = counted(len(dataset.records), "image")
        tell(
            runner,
            f"Training on {images}: {dataset.legend.task} of {', '.join(dataset.legend.classes)}, "
            f"typically {scale.size:.0f} px across. Images are {sized}.",
        )
        names = dataset.legend.classes
        if close := ", ".join(names[label] for label in scale.close_classes):
            factor = scale.factor * scale.closer
            tell(runner, f"For the far smaller {close}, images are also scaled by {factor:.2f}.")
        for label in scale.too_small():
            tell(runner, f"{names[label]} is too small or too rare to be found.", logging.WARNING)

    def before_train_epoch(self, runner: Runner) -> None:
        np.random.seed([runner.seed, runner.epoch, get_rank()])

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        # Dropout and the choice of prompts then depend on the step alone, as resuming needs.
        torch.manual_seed(hash((runner.seed, runner.iter, get_rank())))

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        loss = outputs["loss"].detach().clone()
        all_reduce(loss)
        if not loss.isfinite():
            raise UserError(
                f"Training diverged: the loss at step {runner.iter + 1} is not a finite number, "
                "so no model was written. Lower the learning rates."
            )

    def after_train(self, runner: Runner) -> None:
        Ranks().on_first(lambda: self._finish(runner))

    def _finish(self, runner: Runner) -> None:
        """Check the model, and only then let it replace an earlier one."""
        model, dataset = unwrapped(runner).eval(), runner.train_dataloader.dataset
        folder, run = Path(runner.work_dir), runner.message_hub.get_info("run_identity")
        if runner.iter == self._first_step and _take_if_written(model, folder, run):
            return
        if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
            raise UserError("Training diverged in its last step. Lower the learning rates.")
        examples = dataset.examples()
        read = partial(read_image, levels=model.sample_levels)
        made = model.calibrate((read(record.path), record) for record in examples)
        runner.message_hub.update_info(EXAMPLE_RESULTS, made, resumed=False)
        results = made or (model.segment(read(record.path)) for record in examples)
        if not any(result.count for result in results):
            finding = "The model finds nothing in its own training images"
            if runner.cfg.get("must_learn"):
                raise UserError(
                    f"{finding}, so it was not written. "
                    "Check the labels with `sam-peft inspect DATA --out DIR`."
                )
            advice = " It needs more steps." if runner.iter else ""
            tell(runner, f"{finding}.{advice}", logging.WARNING)
        write_adapter(folder / FILE_NAME, model, runner.cfg.model.to_dict(), dataset.notes, run)
        for score_of_earlier_model in "metrics.json", "report.html":
            (folder / score_of_earlier_model).unlink(missing_ok=True)


def _take_if_written(model: torch.nn.Module, folder: Path, run: Any) -> bool:
    """If the folder's adapter file is this very model, finished, load it."""
    try:
        saved = read_adapter(folder)
    except UserError:
        return False
    trained = [(name, one.cpu()) for name, one in model.named_parameters() if one.requires_grad]
    if saved.run != run or not all(torch.equal(saved.tensors[name], one) for name, one in trained):
        return False
    model.load_state_dict(saved.tensors)
    return True


@HOOKS.register_module()
class ProgressHook(ClosingHook):
    """Shows the step, the loss and the time left."""

    @master_only
    def before_train_epoch(self, runner: Runner) -> None:
        if hasattr(self, "_advance") or runner.iter >= runner.max_iters:
            return
        bar = progress_bar("Training", runner.max_iters, runner.iter)
        self._advance, self._loss = self.opened.enter_context(bar), 0.0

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
            self.close()
