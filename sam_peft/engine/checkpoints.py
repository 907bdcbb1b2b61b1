"""Checkpoints that survive a kill, and the choice of what a run starts from."""

import signal
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from mmengine.dist import all_reduce, is_main_process, master_only
from mmengine.hooks import CheckpointHook
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, Runner

from sam_peft.engine.adapter_file import FILE_NAME, read_adapter
from sam_peft.engine.hooks import AdapterHook, ClosingHook, close_hooks, tell
from sam_peft.engine.identity import RunIdentity, identify
from sam_peft.engine.work_folder import (
    LOCK,
    META_KEY,
    POINTER,
    last_checkpoint,
    numbered,
    read_checkpoint,
    refuse_finished,
)
from sam_peft.errors import UserError
from sam_peft.formats.atomic import atomic_path, write_text
from sam_peft.inference.ranks import Ranks
from sam_peft.registry import HOOKS

FIRST_WEIGHTS = "first_weights"  # the message with what the run began with
_ECHO_SECONDS = 1.0  # `timeout` and launchers deliver one signal twice


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook, ClosingHook):
    """MMEngine's `CheckpointHook`, with its arguments, for local folders.

    A checkpoint is whole before an older one goes, and holds only tensors and plain values. Ctrl-C
    and SIGTERM save before they stop the run. A finished model is replaced only if the config has
    `overwrite=True`, and a run resumes only from itself.
    """

    file_backend: Any
    _asked_at = float("-inf")

    def before_run(self, runner: Runner) -> None:
        if not isinstance(runner._train_loop, BaseLoop):
            return  # a test
        if self.args:  # MMEngine's hook takes any keyword
            raise UserError(f"default_hooks.checkpoint has no setting {min(self.args)}.")
        self._run, self._load_from = identify(runner), runner._load_from
        runner.message_hub.update_info("run_identity", asdict(self._run), resumed=False)
        start = Ranks().on_first(lambda: self._choose_start(runner))
        self._fresh, self._due = start is None, False
        runner._resume = start is not None and start.name != FILE_NAME
        self._first_weights = self._began_with(start)
        runner.message_hub.update_info(FIRST_WEIGHTS, self._first_weights, resumed=False)
        if start is not None:
            runner._load_from = str(start)
            if not runner._resume:  # a finished run whose checkpoints were deleted
                runner.train_loop._iter = runner.max_iters
                runner.train_loop._epoch = runner.max_epochs

    def _began_with(self, start: Path | None) -> str | None:
        """`load_from`, unless that names a checkpoint of this run, now or when it was stopped."""
        if start is None or not self._load_from:
            return self._load_from
        earlier = read_checkpoint(start)
        named = start == Path(self._load_from).absolute() or earlier.load_from == self._load_from
        return earlier.first_weights if named else self._load_from

    def _choose_start(self, runner: Runner) -> Path | None:
        """The file to go on from, or None for a fresh run."""
        folder, overwrite = Path(runner.work_dir), runner.cfg.get("overwrite")
        try:
            self.opened.enter_context(FileLock(folder / LOCK, timeout=0))
        except Timeout as error:
            raise UserError(f"{folder}: another training is running in it.") from error
        found = self._earlier_run(folder) if runner._resume else None
        if not overwrite and (found is None or found[0] == Path(self._load_from or "").absolute()):
            refuse_finished(folder)
        if found is None:
            return None
        path, earlier = found
        if earlier is None:
            conflict: str | None = "it is damaged, or no training run of sam_peft wrote it"
        else:
            conflict = self._run.conflict(earlier)
            if not conflict and path.name == FILE_NAME and self._run.steps > earlier.steps:
                conflict = "its checkpoints are gone, so it cannot be made longer"
        if conflict and not overwrite:
            raise UserError(
                f"{path}: cannot resume, because {conflict}. Repeat the first command's options "
                "or give the folder's own config file as --config. Or start afresh, with another "
                "--work-dir or --overwrite."
            )
        return None if conflict else path

    def _earlier_run(self, folder: Path) -> tuple[Path, RunIdentity | None] | None:
        last = last_checkpoint(folder)
        # To MMEngine, `load_from` with `resume` names the checkpoint; else it is the first weights.
        if self._load_from and not (last and last.load_from == self._load_from):
            named = read_checkpoint(Path(self._load_from).absolute())
            if named.run and not self._run.conflict(named.run):
                return named.path, named.run
        if last:
            return last.path, last.run
        if (folder / FILE_NAME).exists():
            run = read_adapter(folder).run
            return folder / FILE_NAME, RunIdentity(**run) if run else None
        return None

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint.get("meta", {}).pop("config", None)  # `Runner.resume` would execute this text

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        if self._fresh:
            self._clear(runner)
        elif runner.iter < runner.max_iters:
            tell(runner, f"Resuming at step {runner.iter} of {runner.max_iters}.")
        else:
            tell(runner, f"All {runner.max_iters} steps are done already.")
        if is_main_process():
            for partial in filter(Path.is_file, Path(runner.work_dir).glob(".partial-*")):
                partial.unlink()
        self._stopping = runner.iter >= runner.max_iters  # with nothing to save, stop at once
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                before = signal.signal(number, self._ask_to_stop)
                self.opened.callback(signal.signal, number, before)

    def _ask_to_stop(self, number: int, frame: Any) -> None:
        if not self._stopping:
            self._stopping, self._asked_at = True, time.monotonic()
        elif time.monotonic() - self._asked_at > _ECHO_SECONDS:
            raise KeyboardInterrupt

    @master_only
    def _clear(self, runner: Runner) -> None:
        """Leave nothing of an older run to be resumed, but keep its model."""
        folder = Path(runner.work_dir)
        last = last_checkpoint(folder)
        if last and last.is_model and last.path.parent == folder:
            last.path.replace(folder / "replaced.pth")
        if (folder / FILE_NAME).exists():
            # Otherwise a kill before the first checkpoint would look like a finished run.
            self._save(runner, 0, 0)
        else:
            (folder / POINTER).unlink(missing_ok=True)
            self._prune(-1)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if not self.by_epoch and self.every_n_train_iters(runner, self.interval, self.save_begin):
            self._due = True
        # A loop resumes exactly only between epochs, if it has them, and with no gradient pending.
        pending = not getattr(runner.optim_wrapper, "should_update", lambda: True)()
        if not pending and not isinstance(runner.train_loop, EpochBasedTrainLoop):
            self._pause(runner, runner.epoch, runner.iter + 1)

    def after_train_epoch(self, runner: Runner) -> None:
        if isinstance(runner.train_loop, EpochBasedTrainLoop):
            if self.by_epoch and self.every_n_epochs(runner, self.interval, self.save_begin):
                self._due = True
            self._pause(runner, runner.epoch + 1, runner.iter)

    def _pause(self, runner: Runner, epochs: int, steps: int) -> None:
        stopping = torch.tensor(float(self._stopping))
        all_reduce(stopping, "max")
        if self._due or stopping or (self.save_last and steps >= runner.max_iters):
            self._due = False
            try:
                self._save(runner, epochs, steps)
            except OSError as error:
                raise UserError(
                    f"{self.out_dir}: step {steps} could not be saved: {error.strerror}. "
                    "Any earlier checkpoint is whole, and --resume goes on from it."
                ) from error
        if stopping:
            Ranks().gather(None)  # a launcher ends every rank once one has left
            close_hooks(runner)
            tell(runner, f"Saved step {steps}. Go on with the same command and --resume.")
            raise KeyboardInterrupt
        self._stopping |= steps >= runner.max_iters

    @master_only
    def _save(self, runner: Runner, epochs: int, steps: int) -> None:
        number = epochs if self.by_epoch else steps
        path = Path(str(self.out_dir), self.filename_tmpl.format(number)).absolute()
        adapter = any(isinstance(hook, AdapterHook) for hook in runner.hooks)
        own = {"run": asdict(self._run), "load_from": self._load_from}
        own["first_weights"] = self._first_weights
        own["is_model"] = steps >= runner.max_iters and not adapter  # type: ignore[assignment]
        with atomic_path(path) as partial:
            runner.save_checkpoint(
                str(partial.parent),
                partial.name,
                save_optimizer=self.save_optimizer,
                save_param_scheduler=self.save_param_scheduler,
                meta={"epoch": epochs, "iter": steps, META_KEY: own},
            )
        self.last_ckpt = str(path)
        write_text(Path(runner.work_dir, POINTER), self.last_ckpt)
        self._prune(number)
        runner.logger.info(f"Saved {path}")

    def _prune(self, newest: int) -> None:
        """Keep `max_keep_ckpts` up to `newest`. Any later one is of an abandoned run."""
        files = numbered(Path(str(self.out_dir)), self.filename_tmpl)
        kept = [number for number in files if number <= newest][-max(self.max_keep_ckpts, 0) :]
        for number, path in files.items():
            if number not in kept and path.resolve() != Path(self._load_from or "").resolve():
                path.unlink()

    def _save_best_checkpoint(self, runner: Runner, metrics: dict[str, Any]) -> None:
        """As MMEngine does, but the old best goes only when the new one is written."""
        doomed: list[str] = []
        backend = self.file_backend
        self.file_backend = type(backend)()
        self.file_backend.remove = doomed.append
        super()._save_best_checkpoint(runner, metrics)
        self.file_backend = backend
        for path in doomed:
            backend.remove(path)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        hub = checkpoint["message_hub"]
        hub["log_scalars"] = {}
        hub["resumed_keys"] = dict.fromkeys(hub["runtime_info"], True)
        for key in checkpoint.keys() - {"state_dict"}:
            checkpoint[key] = _plain(checkpoint[key])


def _plain(value: Any) -> Any:
    """`value` in the types that `torch.load` reads with `weights_only`."""
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_plain, value))
    return value.tolist() if type(value).__module__ == "numpy" else value
