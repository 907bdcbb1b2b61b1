"""Does `label_next.csv` beat a random pick? Train on two images, add two more, and score.

DATA is a folder with `train` and `test`. The runs are shortened.
"""

import argparse
from pathlib import Path

import numpy as np

import sam_peft
from sam_peft.datasets.few_shot import choose_shots
from sam_peft.engine.configs import DEFAULT_CONFIG, Options, load_config
from sam_peft.engine.runner import build_runner
from sam_peft.formats.folders import read_data
from sam_peft.prediction.evaluation import evaluate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--weights", metavar="FILE")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/ranking"))
    given = parser.parse_args()
    records = read_data(given.data).splits["train"]

    def without(some):
        return [one for one in records if one.name not in {other.name for other in some}]

    def fit(folder, chosen, seed, steps):
        held_out = [one.name for one in without(chosen)]
        changes = {"train_cfg.max_iters": steps, "train_dataloader.dataset.held_out": held_out}
        changes |= {"quiet": True, "overwrite": True}
        options = Options(folder, given.data, seed=seed, weights=given.weights, cfg_options=changes)
        build_runner(load_config(DEFAULT_CONFIG, options)).train()
        return sam_peft.load(folder)

    for seed in given.seeds:
        first = choose_shots(records, 2, seed)
        model, rest = fit(given.work_dir / f"first{seed}", first, seed, 100), without(first)
        doubts = np.array([model(one.path).doubt for one in rest])
        chance = np.random.default_rng(seed + 9).permutation(len(rest))
        for name, order in ("ranked", np.argsort(-doubts, kind="stable")), ("random", chance):
            folder = given.work_dir / f"{name}{seed}"
            model = fit(folder, first + [rest[index] for index in order[:2]], seed, 130)
            metrics = evaluate(model, given.data, folder / "score")
            figures = metrics["objects/AP50"], metrics["count/error"]
            print("Seed {}, {}: AP50 {:.3f}, count error {:.3f}".format(seed, name, *figures))


if __name__ == "__main__":
    main()
