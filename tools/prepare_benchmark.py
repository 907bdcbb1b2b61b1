"""Turn a downloaded cross-domain benchmark into the folder that configs/cdtap/ reads."""

import argparse
from pathlib import Path

from sam_peft.arguments import run_command
from sam_peft.formats.benchmarks import READERS, prepare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=READERS)
    parser.add_argument("source", type=Path, metavar="DOWNLOAD", help="the unpacked files")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder")
    parser.add_argument("--size", type=int, default=400, help="the side of the written images")
    parser.add_argument("--shots", type=int, default=5, help="images of each class for train/")
    parser.add_argument("--seed", type=int, default=0, help="chooses those images")
    arguments = parser.parse_args()
    for split, count in prepare(**vars(arguments)).items():
        print(f"{arguments.out / split}: {count} images")


if __name__ == "__main__":
    raise SystemExit(run_command(main))
