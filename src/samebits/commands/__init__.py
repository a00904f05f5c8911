"""The command line. Each verb is a module with `add_arguments(parser)` and `run(options) -> int`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from samebits.errors import SamebitsError, say
from samebits.intercept.launch import ProgramInterrupted
from samebits.version import __version__

TROUBLE = 2
VERBS = {
    "demo": "see a diagnosis of a built-in model",
    "compare": "run two commands, say where and why they differ, and test that by experiment",
    "record": "run a program and write a recording of it",
    "diff": "say where and why recordings differ",
    "show": "describe one recording",
    "replay": "rerun a full recording's operations on this machine",
    "run": "run a program under other arithmetic, without recording",
    "check": "test on one machine whether results will survive other hardware",
    "fix": "find the smallest set of precision pins that restores a metric",
    "doctor": "measure this machine's arithmetic, compare two machines, or check an extension",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = argparse.ArgumentParser(
        prog="samebits", description="Find out why a PyTorch program gives different numbers on another machine."
    )
    parser.add_argument("--version", action="version", version=f"samebits {__version__}")
    verbs = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for verb, summary in VERBS.items():
        verb_parser = verbs.add_parser(verb, help=summary, description=summary.capitalize() + ".", allow_abbrev=False)
        # Only the chosen verb is imported: `record` must reach the program without having loaded NumPy.
        if arguments[:1] == [verb]:
            module = importlib.import_module(f"{__name__}.{verb}")
            module.add_arguments(verb_parser)
            verb_parser.set_defaults(run=module.run)
    if not arguments:
        parser.print_help(sys.stderr)
        return TROUBLE
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except SamebitsError as error:
        say(str(error))
        return TROUBLE
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return TROUBLE
    except ProgramInterrupted:
        # Only an uncaught KeyboardInterrupt makes Python die of SIGINT, as the program would have.
        sys.excepthook = lambda *_: None
        raise KeyboardInterrupt from None
    except KeyboardInterrupt:
        say("interrupted")
        return 130
