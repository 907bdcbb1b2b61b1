"""The training loop of a model that has nothing to train."""

from typing import Any

from mmengine.runner import IterBasedTrainLoop, Runner

from sam_peft.registry import LOOPS


@LOOPS.register_module()
class NoTrainingLoop(IterBasedTrainLoop):
    """Takes no step, whatever length it is given; the hooks still write the adapter file."""

    def __init__(self, runner: Runner, dataloader: Any, **length: Any) -> None:
        super().__init__(runner, dataloader, max_iters=0)
