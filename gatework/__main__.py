"""The `gatework` command as a process, which `python -m gatework` also starts."""

import gc
import os
import sys

_HUGE_PAGES = "glibc.malloc.hugetlb"


def run() -> None:
    """Runs the command and exits."""
    _restart_with_huge_pages()
    # JAX and its kin make many lasting objects. Searching those for garbage, again and again
    # as they are imported and once more at exit, would add half a second to every command.
    gc.set_threshold(50_000)
    from gatework.cli import main  # Only now, or the restart would import it twice.

    status = main()
    gc.freeze()
    sys.exit(status)


def _restart_with_huge_pages() -> None:
    """XLA maps its scratch memory afresh at each call, and 4 KB at a time that is slow.

    glibc can ask for huge pages, but reads that setting only as a process starts.
    """
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    # Started in any other way, the process is that of a program which only calls this one.
    is_ours = os.path.basename(sys.orig_argv[-len(sys.argv) :][0]) == "gatework"
    if sys.platform == "linux" and is_ours and _HUGE_PAGES not in tunables:
        os.environ["GLIBC_TUNABLES"] = f"{tunables}:{_HUGE_PAGES}=1".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


if __name__ == "__main__":
    run()
