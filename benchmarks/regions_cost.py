"""What CDTAP costs: its training beside the default recipe's, a query beside stock SAM's pass."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

import sam_peft
from sam_peft.formats.folders import read_data
from sam_peft.formats.images import read_image


def time_training(config: str, data: str, folder: Path) -> None:
    command = [sys.executable, "-m", "sam_peft", "train", data, "--config", config]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "--work-dir", str(folder)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Training {config} failed.")
    gibibytes = usage.ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    print(f"Training {config}: {time.perf_counter() - start:.0f} s, {gibibytes:.2f} GiB at most")


@torch.no_grad()
def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_query(model_file: Path, data: str) -> None:
    model = sam_peft.load(model_file, device="cpu")
    image = read_image(next(iter(read_data(data, "regions").splits.values()))[0].path)
    stock = model.module.backbone.encoder  # segment-anything's module, with its own forward pass
    query = seconds(lambda: model(image))
    whole = seconds(lambda: stock(torch.zeros(1, 3, stock.img_size, stock.img_size)))
    print(f"A query: {query:.2f} s. The stock encoder: {whole:.2f} s. Ratio: {query / whole:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("regions", metavar="REGIONS", help="a labelled folder for CDTAP")
    parser.add_argument("--objects", metavar="DATA", help="also train the default recipe on this")
    parser.add_argument("--model", type=Path, help="time this model's query, and train no CDTAP")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or Path(folder, "cdtap")
        if not arguments.model:
            time_training("cdtap", arguments.regions, model)
        if arguments.objects:
            time_training("dsga_lora", arguments.objects, Path(folder, "default"))
        time_query(model, arguments.regions)


if __name__ == "__main__":
    main()
