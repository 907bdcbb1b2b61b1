"""The `sam-peft` command. Each subcommand imports what it needs, so that help is instant."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import sam_peft
from sam_peft.arguments import (
    add_labels,
    add_loading,
    add_run,
    add_training,
    add_weights,
    run_command,
    to_options,
)
from sam_peft.errors import UserError

if TYPE_CHECKING:
    from sam_peft.prediction.batch import Model

SUPPORT_HELP = "for a CDTAP model: segment the classes of this labelled folder, with no training"
SCALE_HELP = "resize first: 0.5 for twice the training photos' resolution"
DATA_HELP = "a labelled folder or an annotation file"
MODEL_HELP = "an adapter.safetensors file"


def _load(arguments: argparse.Namespace) -> "Model":
    support = getattr(arguments, "support", None)
    given = arguments.cnn_weights, arguments.precision, arguments.scale
    return sam_peft.load(arguments.model, arguments.weights, None, support, *given)


def _train(arguments: argparse.Namespace) -> None:
    from sam_peft.engine.configs import DEFAULT_CONFIG
    from sam_peft.engine.training import train

    options = to_options(arguments)
    # The terminal gets the progress bar; MMEngine's own log still goes to the work folder.
    options.cfg_options.setdefault("quiet", True)
    train(arguments.config or DEFAULT_CONFIG, options, arguments.resume, arguments.folds)


def _predict(arguments: argparse.Namespace) -> None:
    from sam_peft.prediction.batch import predict_images

    failed = predict_images(
        _load(arguments),
        arguments.inputs,
        arguments.out,
        scale=arguments.scale,
        pixel_size=arguments.pixel_size,
        unit=arguments.unit,
        labelme=arguments.labelme,
    )
    if os.environ.get("RANK", "0") == "0":
        print(f"Report: {Path(arguments.out, 'report.html')}")
    if failed:
        raise UserError("\n".join(["These images were not done:", *failed]))


def _evaluate(arguments: argparse.Namespace) -> None:
    from sam_peft.prediction.evaluation import evaluate

    model = _load(arguments)
    evaluate(model, arguments.data, arguments.out, arguments.labels, arguments.scale)


def _inspect(arguments: argparse.Namespace) -> None:
    from sam_peft.inspection import inspect

    inspect(arguments.data, arguments.out, arguments.task, arguments.labels)


def _compare(arguments: argparse.Namespace) -> None:
    from sam_peft.engine.comparison import METHODS, compare

    methods, shots = arguments.methods or list(METHODS), arguments.shot_counts
    compare(to_options(arguments), methods, shots, arguments.seeds, arguments.paper)


def _explain(arguments: argparse.Namespace) -> None:
    from sam_peft.explanation import explain

    given = arguments.images, arguments.labels, arguments.weights, arguments.cnn_weights
    explain(arguments.models, arguments.data, arguments.out, *given)


def _export(arguments: argparse.Namespace) -> None:
    from sam_peft.prediction.export import export

    for path in export(arguments.model, arguments.out, arguments.weights):
        print(f"Wrote {path}")


def _demo(arguments: argparse.Namespace) -> None:
    from sam_peft.datasets.few_shot import SYNTHETIC_NOTE, sample_folder
    from sam_peft.engine.adapter_file import FILE_NAME, read_adapter
    from sam_peft.engine.training import train
    from sam_peft.prediction.batch import predict_images

    options = to_options(arguments)
    options.cfg_options.setdefault("quiet", True)
    earlier = Path(arguments.work_dir, FILE_NAME)
    # An earlier demo is resumed, or replaced if its settings differ; a model of real data is safe.
    options.overwrite = earlier.exists() and SYNTHETIC_NOTE in read_adapter(earlier).notes
    train("dsga_lora_chickpea_10shot", options, resume=True)
    out = Path(arguments.work_dir, "predictions")
    model = sam_peft.load(arguments.work_dir, arguments.weights)
    predict_images(model, [sample_folder() / "test"], out)
    print(f"Predictions: {(out / 'report.html').resolve()}")
    print(f"Report: {Path(arguments.work_dir, 'report.html').resolve()}")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("sam-peft", description=sam_peft.__doc__)
    parser.add_argument("--version", action="version", version=sam_peft.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    train = commands.add_parser("train", help="learn from a labelled folder")
    train.add_argument("data", metavar="DATA", help=DATA_HELP)
    train.add_argument("--work-dir", required=True, metavar="DIR", help="gets the model and report")
    train.add_argument("--config", metavar="NAME_OR_FILE", help="another recipe than the default")
    add_training(train)
    train.set_defaults(run=_train)

    predict = commands.add_parser("predict", help="segment, count and measure new images")
    predict.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    predict.add_argument("inputs", nargs="+", metavar="INPUT", help="images, or folders of them")
    predict.add_argument("--out", required=True, metavar="DIR")
    predict.add_argument("--scale", type=float, metavar="X", help=SCALE_HELP)
    predict.add_argument("--pixel-size", type=float, metavar="SIZE", help="a pixel's side in UNIT")
    predict.add_argument("--unit", default="mm", help="the unit of --pixel-size (default: mm)")
    predict.add_argument("--labelme", action="store_true", help="also write files to correct")
    predict.add_argument("--support", metavar="DIR", help=SUPPORT_HELP)
    add_loading(predict)
    predict.set_defaults(run=_predict)

    evaluate = commands.add_parser("evaluate", help="score a model on a labelled folder")
    evaluate.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    evaluate.add_argument("data", metavar="DATA", help=DATA_HELP)
    evaluate.add_argument("--out", required=True, metavar="DIR")
    evaluate.add_argument("--scale", type=float, metavar="X", help=SCALE_HELP)
    add_labels(evaluate, task=False)
    evaluate.add_argument("--support", metavar="DIR", help=SUPPORT_HELP)
    add_loading(evaluate)
    evaluate.set_defaults(run=_evaluate)

    inspect = commands.add_parser("inspect", help="show what is read from a labelled folder")
    inspect.add_argument("data", metavar="DATA", help=DATA_HELP)
    inspect.add_argument("--out", metavar="DIR", help="also write the labels and overlays")
    add_labels(inspect)
    inspect.set_defaults(run=_inspect)

    compare = commands.add_parser("compare", help="tables of methods by shots and seeds")
    compare.add_argument("data", metavar="DATA", help="a folder with train/ and test/ or val/")
    compare.add_argument("--work-dir", required=True, metavar="DIR", help="continued if it exists")
    compare.add_argument(
        "--methods", nargs="+", metavar="NAME_OR_FILE", help="by default the DSGA paper's 13"
    )
    compare.add_argument(
        "--shots", dest="shot_counts", nargs="+", type=int, default=[2, 4, 8, 10], metavar="K"
    )
    compare.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], metavar="N")
    compare.add_argument("--paper", action="store_true", help="use the published recipe")
    add_run(compare)
    compare.set_defaults(run=_compare)

    explain = commands.add_parser("explain", help="Grad-CAM and t-SNE of models, side by side")
    explain.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    explain.add_argument("--data", required=True, metavar="DATA", help=DATA_HELP)
    explain.add_argument("--out", required=True, metavar="DIR")
    explain.add_argument("--images", type=int, default=4, metavar="N", help="default: 4")
    add_labels(explain, task=False)
    add_weights(explain)
    explain.set_defaults(run=_explain)

    export = commands.add_parser("export", help="write a model as ONNX")
    export.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    export.add_argument("--out", required=True, metavar="FILE", help="a name that ends in .onnx")
    add_weights(export)
    export.set_defaults(run=_export)

    demo = commands.add_parser("demo", help="train and predict on a drawn sample of pods")
    demo.add_argument("--work-dir", default="work_dirs/demo", metavar="DIR")
    add_run(demo)
    demo.set_defaults(run=_demo)
    for command in train, predict, evaluate, demo:
        command.add_argument("--cpu", action="store_true", help="use no GPU, even if there is one")
    return parser


def _run(arguments: argparse.Namespace) -> None:
    if getattr(arguments, "cpu", False):
        from mmengine.device import utils

        utils.DEVICE = "cpu"  # MMEngine has no setting for it
    arguments.run(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    return run_command(lambda: _run(arguments))
