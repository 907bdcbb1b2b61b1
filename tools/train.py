"""Train a config."""

import argparse

from sam_peft.arguments import add_training, run_command, to_options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", metavar="CONFIG")
    parser.add_argument("--data", metavar="DIR", help="a labelled folder or an annotation file")
    parser.add_argument("--work-dir", metavar="DIR", help="by default work_dirs/CONFIG")
    parser.add_argument("--amp", action="store_true", help="mixed precision, where it is faster")
    parser.add_argument("--auto-scale-lr", action="store_true", help="by the config's batch size")
    add_training(parser)
    arguments = parser.parse_args()

    from sam_peft.engine.training import train

    train(arguments.config, to_options(arguments), arguments.resume, arguments.folds)


if __name__ == "__main__":
    raise SystemExit(run_command(main))
