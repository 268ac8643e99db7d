"""The `gatework` command as a process, which `python -m gatework` also starts."""

import gc
import sys

from gatework.cli import main


def run() -> None:
    """Runs the command and exits."""
    # JAX and its kin make many lasting objects. Searching those for garbage, again and again
    # as they are imported and once more at exit, would add half a second to every command.
    gc.set_threshold(50_000)
    status = main()
    gc.freeze()
    sys.exit(status)


if __name__ == "__main__":
    run()
