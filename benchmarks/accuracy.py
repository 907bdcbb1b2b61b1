"""Train and score the default recipe, and print a row of a Markdown table for each run.

Each SET is a folder with `train` and `test`.
"""

import argparse
import json
from pathlib import Path

from measure import command

COLUMNS = "objects/AP50", "objects/F1", "count/error", "count/identity_R2", "regions/mIoU"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", metavar="SET", type=Path)
    parser.add_argument("--shots", nargs="+", type=int, default=[None])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/accuracy"))
    given = parser.parse_args()
    print(f"| set | shots | seed | {' | '.join(COLUMNS)} |\n{'|---' * (3 + len(COLUMNS))}|")
    for data in given.sets:
        for shots in given.shots:
            for seed in given.seeds:
                folder = given.work_dir / f"{data.name}-{shots or 'all'}-{seed}"
                options = ["--seed", seed, "--resume"] + (["--shots", shots] if shots else [])
                command("-m", "sam_peft", "train", data, "--work-dir", folder, *options)
                metrics = json.loads((folder / "metrics.json").read_text())
                cells = [f"{metrics[name]:.3f}" if name in metrics else "" for name in COLUMNS]
                print(
                    f"| {data.name} | {shots or 'all'} | {seed} | {' | '.join(cells)} |", flush=True
                )


if __name__ == "__main__":
    main()
