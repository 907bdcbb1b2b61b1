"""The arguments and error handling that `sam-peft` and the scripts in `tools/` share."""

import argparse
import atexit
import gc
import io
import logging
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING

from sam_peft.errors import UserError

if TYPE_CHECKING:
    from sam_peft.engine.configs import Options


def add_weights(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", metavar="FILE", help="SAM's base weights: a local file, vit_b, vit_l or vit_h"
    )
    parser.add_argument("--cnn-weights", metavar="FILE", help="a local file of CDTAP's ResNet")


def add_loading(parser: argparse.ArgumentParser) -> None:
    add_weights(parser)
    parser.add_argument(
        "--precision", help="auto, float32, bfloat16 or int8, in place of the model's own"
    )


def add_labels(parser: argparse.ArgumentParser, task: bool = True) -> None:
    parser.add_argument(
        "--labels", action="append", help="a labelling to read, where the folder has several"
    )
    if task:
        parser.add_argument(
            "--task", choices=["objects", "regions"], help="by default it follows the labels"
        )


def add_run(parser: argparse.ArgumentParser) -> None:
    add_labels(parser)
    add_weights(parser)
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override the config, as in train_cfg.max_iters=200",
    )
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)


def add_training(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shots", type=int, metavar="K", help="train on K images only")
    parser.add_argument("--seed", type=int, metavar="N", help="chooses the shots and the crops")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    parser.add_argument("--overwrite", action="store_true", help="replace a finished model")
    parser.add_argument("--folds", type=int, metavar="N", help="score by cross-validation")
    add_run(parser)


def to_options(arguments: argparse.Namespace) -> "Options":
    from mmengine.config import DictAction

    from sam_peft.engine.configs import Options, resolve_weights

    given = {f.name: getattr(arguments, f.name) for f in fields(Options) if f.name in arguments}
    if wrong := [pair for pair in arguments.cfg_options if "=" not in pair]:
        raise UserError(f"--cfg-options takes KEY=VALUE, not {wrong[0]}.")
    parsed = argparse.Namespace()
    DictAction([], "options")(argparse.ArgumentParser(), parsed, arguments.cfg_options)
    if getattr(arguments, "cnn_weights", None):
        parsed.options["model.cnn.weights"] = resolve_weights(arguments.cnn_weights)
    return Options(**given | {"cfg_options": parsed.options})


def run_command(command: Callable[[], object]) -> int:
    """Run `command` with the log on the terminal, and turn a user's mistake into a message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names that the console cannot show
    atexit.register(gc.freeze)  # or Python ends with a second's search of torch for garbage
    log = logging.getLogger("sam_peft")
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        command()
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except ImportError as error:
        if error.name != "cv2":
            raise
        pip = f"{sys.executable} -m pip"
        print(
            f"error: OpenCV cannot load ({error}). Install the build that needs no screen:\n"
            f"{pip} uninstall -y opencv-python && "
            f"{pip} install --force-reinstall --no-deps opencv-python-headless",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    return 0
