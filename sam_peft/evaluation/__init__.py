"""Metrics. Importing this package registers them."""

from sam_peft.evaluation.counting import CountMetric
from sam_peft.evaluation.episodes import EpisodeMetric
from sam_peft.evaluation.foreground import ForegroundMetric
from sam_peft.evaluation.objects import ObjectMetric
from sam_peft.evaluation.regions import RegionMetric
from sam_peft.evaluation.scoring import ReportMetric

__all__ = [
    "CountMetric",
    "EpisodeMetric",
    "ForegroundMetric",
    "ObjectMetric",
    "RegionMetric",
    "ReportMetric",
]
