"""Score a checkpoint or an adapter file on a config's test set."""

import argparse

from sam_peft.arguments import add_run, run_command, to_options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", metavar="CONFIG")
    parser.add_argument("checkpoint", metavar="CHECKPOINT")
    parser.add_argument("--data", metavar="DIR", help="a labelled folder or an annotation file")
    parser.add_argument("--work-dir", metavar="DIR", help="by default work_dirs/CONFIG")
    parser.add_argument("--out", metavar="FILE", help="write the predictions (ours as COCO)")
    parser.add_argument("--show-dir", metavar="DIR", help="write an overlay of each image")
    parser.add_argument("--show", action="store_true", help="show each overlay in a window")
    parser.add_argument("--wait-time", type=float, default=2, metavar="SECONDS", help="of --show")
    parser.add_argument("--tta", action="store_true", help="use the config's tta_model")
    add_run(parser)
    arguments = parser.parse_args()

    from sam_peft.engine.flags import Outputs
    from sam_peft.engine.testing import run_test

    outputs = Outputs(arguments.out, arguments.show_dir, arguments.show, arguments.wait_time)
    run_test(arguments.config, arguments.checkpoint, to_options(arguments), outputs, arguments.tta)


if __name__ == "__main__":
    raise SystemExit(run_command(main))
