"""Stand-ins for the commands that the launch scripts call: `python cluster_stand_ins.py NAME ARGS`.

They share the folder $WORLD. Its file `plan` says how each run of gatework ends: with a status, or

    preempt, delete   the slice is taken away, by the cloud or by a person
    drop              the connection drops, and the run succeeds after that
    reboot            the run vanishes without a status
    wait              it runs until SIGTERM, and then saves and exits with 143
"""

import argparse
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time

WORKERS = 2


def provide(folder, *names):
    """Makes each of `names` a command in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -S "{__file__}" {name} "$@"\n'
        )
        (folder / name).chmod(0o755)


def calls(world, *start):
    """The commands so far that begin with the words `start`."""
    lines = (world / "calls").read_text().splitlines() if (world / "calls").exists() else []
    return [words for words in map(json.loads, lines) if words[: len(start)] == list(start)]


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gatework(world, args):
    runs = world / f"runs.{os.environ['WORKER']}"
    index = len(runs.read_text()) if runs.exists() else 0
    runs.write_text("x" * (index + 1))
    ending = (world / "plan").read_text().split()[index]
    print(f"Run {index} has started.", flush=True)
    if ending == "wait":
        received = []
        signal.signal(signal.SIGTERM, lambda *_: received.append(True))
        (world / f"pid.{os.environ['WORKER']}").write_text(str(os.getpid()))
        wait_for(lambda: received)
        time.sleep(0.2)
        (world / f"saved.{os.environ['WORKER']}").touch()
        return 143
    if ending == "drop":
        (world / "drop").touch()
        wait_for((world / "reconnected").exists)
        time.sleep(0.5)
        return 0
    if ending == "reboot":
        os.kill(os.getppid(), signal.SIGKILL)
        return 0
    if ending in ("preempt", "delete"):
        (world / "initiator").write_text("SERVICE" if ending == "preempt" else "USER")
        (world / "states").write_text("ACTIVE ACTIVE SUSPENDING SUSPENDING SUSPENDING SUSPENDED")
        return 255
    return int(ending)


def gcloud(world, args):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--zone", required=True)
    parser.add_argument("names", nargs="+")
    flags = {
        "queued-resources create": ["--node-id=", "--accelerator-type=", "--runtime-version="],
        "queued-resources describe": [],
        "queued-resources delete": ["--force", "--quiet"],
        "tpu-vm scp": ["--worker="],
        "tpu-vm ssh": ["--worker=", "--command="],
    }
    assert args[:2] == ["compute", "tpus"]
    for flag in flags[" ".join(args[2:4])]:
        action = "store" if flag.endswith("=") else "store_true"
        parser.add_argument(flag.rstrip("="), required=True, action=action)
    parser.add_argument("--spot", action="store_true")
    parser.add_argument("--format")
    parser.add_argument("--ssh-flag", action="append")
    act = {"create": _create, "describe": _describe, "delete": _delete, "scp": _scp, "ssh": _ssh}
    if args[3] != "create" and not (world / "states").exists():
        sys.exit("ERROR: NOT_FOUND")
    return act[args[3]](world, parser.parse_args(args[4:]))


def _homes(world):
    return [world / "slice" / str(worker) for worker in range(WORKERS)]


def _states(world):
    """The present state, and those that later looks will find."""
    return (world / "states").read_text().split()


def _create(world, options):
    if (world / "states").exists() or os.environ.get("QUEUE") == "refuse":
        sys.exit("ERROR: the request was refused")
    states = os.environ.get("QUEUE", "WAITING_FOR_RESOURCES PROVISIONING ACTIVE")
    (world / "states").write_text(states)
    for home in _homes(world):
        home.mkdir(parents=True)


def _describe(world, options):
    if options.format == "value(state.stateInitiator)":
        print((world / "initiator").read_text())
        return
    now, *later = _states(world)
    (world / "states").write_text(" ".join(later or [now]))
    if now == "offline":
        sys.exit("ERROR: no connection")
    print(now)


def _delete(world, options):
    if _states(world)[0] in ("PROVISIONING", "SUSPENDING", "offline"):
        sys.exit("ERROR: it cannot be deleted now")
    (world / "states").unlink()
    shutil.rmtree(world / "slice")


def _scp(world, options):
    assert _states(world)[0] == "ACTIVE" and options.worker == "all"
    for home in _homes(world):
        for file in options.names[:-1]:
            shutil.copy(file, home)


def _ssh(world, options):
    """As gcloud does, it repeats a command that lost its connection, and gives the first error."""
    assert _states(world)[0] == "ACTIVE" and options.worker == "all"

    def connect():
        return [
            subprocess.Popen(
                ["bash", "-c", options.command],
                cwd=home,
                env=os.environ | {"WORKER": home.name},
                start_new_session=True,
            )
            for home in _homes(world)
        ]

    sessions = connect()
    wait_for(lambda: (world / "drop").exists() or None not in [s.poll() for s in sessions])
    if (world / "drop").exists():
        wait_for(lambda: len(calls(world, "gatework")) == WORKERS)
        for session in sessions:
            os.killpg(session.pid, signal.SIGHUP)
        sessions = connect()
        (world / "reconnected").touch()
    return next(filter(None, [session.wait() for session in sessions]), 0)


def python3(world, args):
    assert args == ["-m", "pip", "install", "--quiet", "--target=tools", "uv"]
    provide(pathlib.Path("tools/bin"), "uv")


def uv(world, args):
    if args[0] == "venv":
        os.mkdir("venv")
        return
    files = [str(path.relative_to("source")) for path in pathlib.Path("source").rglob("*")]
    (world / f"source.{os.environ['WORKER']}").write_text("\n".join(files))
    provide(pathlib.Path("venv/bin"), "gatework")


def srun(world, args):
    command = args[args.index("gatework") :]
    tasks = [subprocess.Popen(command, env=os.environ | {"WORKER": str(n)}) for n in range(WORKERS)]
    return max(task.wait() for task in tasks)


def scancel(world, args):
    assert args == ["--signal=TERM", os.environ["SLURM_JOB_ID"]]
    signal_tasks(world)


def signal_tasks(world):
    for file in world.glob("pid.*"):
        os.kill(int(file.read_text()), signal.SIGTERM)


def scontrol(world, args):
    assert len(list(world.glob("saved.*"))) == WORKERS  # A requeue kills what is still running.


def docker(world, args):
    return int((world / "plan").read_text()) if args[0] == "run" else 0


if __name__ == "__main__":
    shared = pathlib.Path(os.environ["WORLD"])
    with (shared / "calls").open("a") as log:
        log.write(json.dumps(sys.argv[1:]) + "\n")
    sys.exit(globals()[sys.argv[1]](shared, sys.argv[2:]))
