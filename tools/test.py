"""Score a checkpoint or an adapter file on a config's test set."""

import argparse

from sam_peft.arguments import add_run, run_command, to_options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", metavar="CONFIG")
    parser.add_argument("checkpoint", metavar="CHECKPOINT")
    parser.add_argument("--data", metavar="DIR", help="a labelled folder or an annotation file")
    parser.add_argument("--work-dir", metavar="DIR", help="by default work_dirs/CONFIG")
    parser.add_argument("--out", metavar="FILE", help="write the predictions as COCO")
    parser.add_argument("--show-dir", metavar="DIR", help="write an overlay of each image")
    add_run(parser)
    arguments = parser.parse_args()

    from sam_peft.engine.testing import run_test

    options = to_options(arguments)
    run_test(arguments.config, arguments.checkpoint, options, arguments.out, arguments.show_dir)


if __name__ == "__main__":
    raise SystemExit(run_command(main))
