"""The processes that share one batch: those of torchrun, or this one alone."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from sam_peft.errors import UserError

Value = TypeVar("Value")
# A rank waits for the slowest one's whole share. A dead rank is noticed at once regardless.
PATIENCE = timedelta(days=30)


class Ranks:
    def __init__(self) -> None:
        self.rank, self.size = 0, int(os.environ.get("WORLD_SIZE", 1))
        if self.size > 1:
            import torch.distributed as distributed

            if not distributed.is_initialized():
                distributed.init_process_group("gloo", timeout=PATIENCE)
                atexit.register(distributed.destroy_process_group)
            self.rank = distributed.get_rank()
            self._group: Any = distributed.new_group(backend="gloo", timeout=PATIENCE)
            self._all_gather = distributed.all_gather_object

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            self._all_gather(values, value, self._group)
        return values

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Run `work` on the first rank, and give every rank its value or its refusal."""
        outcome: Value | UserError | None = None
        if self.rank == 0:
            try:
                outcome = work()
            except UserError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome  # type: ignore[return-value]
