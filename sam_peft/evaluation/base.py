"""The shape that the metrics share: a small summary of each image, combined at the end."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from mmengine.evaluator import BaseMetric

from sam_peft.errors import UserError
from sam_peft.formats.records import Record
from sam_peft.inference.result import Result

Summary = TypeVar("Summary")


class ImageMetric(BaseMetric, Generic[Summary]):
    """Scores data samples that hold a `record` (the truth) and a `result`.

    A figure that the data leaves undefined, such as recall without objects, is left out.
    """

    @abstractmethod
    def summarize(self, record: Record, result: Result) -> Summary | None:
        """What `combine` needs of one image, or None where the metric does not suit the task."""

    @abstractmethod
    def combine(self, summaries: list[Summary]) -> dict[str, float]:
        """The figures of at least one image."""

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        # Exactly one entry a sample: that is how MMEngine drops the samples that pad a rank.
        for sample in data_samples:
            check_pair(sample["record"], sample["result"])
            self.results.append(self.summarize(sample["record"], sample["result"]))

    def compute_metrics(self, results: list[Summary | None]) -> dict[str, float]:
        summaries = [summary for summary in results if summary is not None]
        figures = self.combine(summaries) if summaries else {}
        return {name: float(value) for name, value in figures.items()}


def check_pair(record: Record, result: Result) -> None:
    classes = result.legend.classes
    if tuple(record.shape) != tuple(result.shape):
        raise UserError(
            f"{record.path}: its labels are {record.shape[1]} x {record.shape[0]} pixels, "
            f"its prediction {result.shape[1]} x {result.shape[0]}."
        )
    if any(instance.label >= len(classes) for instance in record.instances):
        raise UserError(f"{record.path} has a class other than the model's: {', '.join(classes)}.")


def name_by_class(figures: dict[str, dict[str, float]]) -> dict[str, float]:
    """Each class's figures as `FIGURE/CLASS`."""
    return {f"{key}/{name}": value for name, own in figures.items() for key, value in own.items()}
