"""The seeded one-way test episodes of the cross-domain benchmark (PATNet's protocol)."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from sam_peft.datasets.episodes import ONE_WAY, Labelled, class_shares
from sam_peft.datasets.few_shot import FewShotDataset
from sam_peft.errors import UserError
from sam_peft.formats.images import read_image
from sam_peft.formats.records import Record
from sam_peft.plural import counted
from sam_peft.registry import DATASETS


def _one_way(record: Record, label: int) -> Record:
    own = [replace(one, label=0) for one in record.instances if one.label == label]
    return replace(record, instances=own)


@DATASETS.register_module()
class BenchmarkEpisodes(FewShotDataset):
    """The classes take turns, and so do a class's queries. A query is never its own support.

    An image takes part for a class if it shows both that class and something else.

    Args:
        episodes, shots, seed: How many episodes there are, with how many support images each.
        all_queries: Take queries from every split, which suits only a model that was trained on
            other data. Otherwise they are the held-out split's; supports come from anywhere.
        legend: Unused, since an episode's support says what its class is.
    """

    def __init__(
        self,
        episodes: int = 600,
        shots: int = 1,
        seed: int = 0,
        all_queries: bool = False,
        legend: dict[str, Any] | None = None,
        **folder: Any,
    ) -> None:
        folder["task"] = "regions"
        super().__init__(**folder)
        if self.split == "train" and not all_queries:
            raise UserError(
                f"{self.root} has no test split. If the model saw none of its images, add "
                "--cfg-options test_dataloader.dataset.all_queries=True."
            )
        if shots < 1 or episodes < 1:
            raise UserError("A test needs 1 or more episodes, each of 1 or more shots.")
        others = [r for name, own in self.data.splits.items() if name != self.split for r in own]
        queries = len(self.records) + len(others) * all_queries
        self.records = self.records + others
        rng, turns = np.random.default_rng(seed), []
        for label, shares in enumerate(class_shares(self.records, len(self.legend.classes))):
            showing = np.flatnonzero((shares > 0) & (shares < 1))
            if len(order := rng.permutation(showing[showing < queries])):
                if len(showing) <= shots:
                    raise UserError(
                        f"{self.root}: {self.legend.classes[label]} is in "
                        f"{counted(len(showing), 'image')}, too few for a query and {shots} more."
                    )
                turns.append((label, order, showing))
        if not turns:
            raise UserError(f"{self.root}: nothing is labelled in the {self.split} images.")
        self.episodes = []
        for episode in range(episodes):
            turn, at = divmod(episode, len(turns))
            label, order, showing = turns[at]
            query = order[turn % len(order)]
            support = rng.permutation(showing[showing != query])[:shots]
            self.episodes.append((label, int(query), support.tolist()))

    def __len__(self) -> int:
        return len(self.episodes)

    def __getitem__(self, key: Any) -> dict[str, Any]:
        label, query, support = self.episodes[key]
        name, record = self.legend.classes[label], _one_way(self.records[query], label)
        record.name = f"{key} {name} {record.name}"
        one_way = SimpleNamespace(legend=ONE_WAY)
        packed = self.pipeline({"record": record, "img_path": str(record.path), "dataset": one_way})
        packed["data_samples"].pop("deep", None)  # like its support, it keeps its own levels
        shots = [_one_way(self.records[index], label) for index in support]
        packed["data_samples"].support = [Labelled(read_image(s.path), s) for s in shots]
        packed["data_samples"].set_metainfo({"episode_class": name})
        return packed
