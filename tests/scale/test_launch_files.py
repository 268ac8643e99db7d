"""The files in launch/, against stand-ins for the commands that they call."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tomllib

import pytest
import yaml
from cluster_stand_ins import WORKERS, calls, provide, signal_tasks, wait_for
from helpers import ROOT

from gatework import cli
from gatework import config as configs

LAUNCH = ROOT / "launch"
TRAIN = ["train", "--config=vmoe/cifar10", "--workdir=gs://bucket/it's a $run"]
JOINED = ["gatework", "train", "--distributed", *TRAIN[1:]]
QUEUE = ["gcloud", "compute", "tpus", "queued-resources"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
INSTALLED = {"pyproject.toml", "setup.py", PROJECT["project"]["readme"], "configs"}
INSTALLED |= {init.parent.name for init in ROOT.glob("*/__init__.py")}


@pytest.fixture
def start(tmp_path):
    """Starts a script among the stand-ins. `plan` says how each run of gatework ends."""
    commands = ("docker", "gatework", "gcloud", "python3", "scancel", "scontrol", "srun")
    provide(tmp_path / "bin", *commands)

    def start(script, plan, args=TRAIN, **settings):
        (tmp_path / "plan").write_text(plan)
        env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "WORLD": str(tmp_path)}
        env |= {"ZONE": "here", "TPU": "v6e-16", "POLL_SECONDS": "0"}
        env |= {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "12"}
        # Under nohup or `&`, the script would inherit signals that are ignored.
        return subprocess.Popen(
            ["env", "--default-signal", LAUNCH / script, *args],
            cwd=tmp_path,
            env=env | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    return start


def finish(process):
    output, _ = process.communicate(timeout=120)
    assert "Traceback" not in output, output  # A stand-in refused what it was asked.
    return process.returncode, output


@pytest.mark.parametrize(
    ("plan", "status", "slices"),
    [
        ("0", 0, 1),
        ("preempt preempt 0", 0, 3),  # As many as MAX_FAILURES.
        ("143 0", 0, 1),
        ("drop", 0, 1),
        ("reboot 0", 0, 1),
        ("2", 2, 1),
        ("1 1", 1, 1),
        ("1 preempt 1", 1, 2),
        ("delete", 1, 1),
    ],
)
def test_tpu_vm_runs_until_it_is_done_or_hopeless(start, tmp_path, plan, status, slices):
    setup = 'echo "$WORKER" >> "$WORLD/setups"'
    got, output = finish(start("tpu_vm.sh", plan, MAX_FAILURES="2", SETUP=setup))
    assert got == status, output
    assert calls(tmp_path, "gatework") == [JOINED] * WORKERS * len(plan.split())
    assert f"Run {len(plan.split()) - 1} has started." in output
    assert len(calls(tmp_path, *QUEUE, "create")) == slices
    assert len((tmp_path / "setups").read_text().split()) == WORKERS * slices
    assert not (tmp_path / "slice").exists()


def test_tpu_vm_asks_for_a_spot_slice_and_copies_only_the_package(start, tmp_path):
    queue = "offline WAITING_FOR_RESOURCES offline PROVISIONING ACTIVE"
    assert finish(start("tpu_vm.sh", "0", QUEUE=queue))[0] == 0
    (create,) = calls(tmp_path, *QUEUE, "create")
    assert {"--spot", "--accelerator-type=v6e-16", "--runtime-version=v2-alpha-tpuv6e"} < {*create}
    files = (tmp_path / "source.1").read_text().splitlines()
    assert {file.split("/")[0] for file in files} == INSTALLED
    assert "configs/vmoe/cifar10.py" in files
    assert not any("__pycache__" in file for file in files)


@pytest.mark.parametrize(
    ("args", "settings", "message", "requests"),
    [
        (TRAIN, {"ZONE": ""}, "Usage", 0),
        (TRAIN, {"TPU": "v9-8"}, "set RUNTIME", 0),
        (["train", "--workdir=runs/mine"], {}, "give --workdir=gs://", 0),
        (TRAIN, {"QUEUE": "refuse"}, "Cannot create", 1),
        (TRAIN, {"QUEUE": "PROVISIONING FAILED"}, "Failure 3 of 3", 3),
        (TRAIN, {"SETUP": "(exit 2); true"}, "Failure 3 of 3", 1),
    ],
)
def test_tpu_vm_gives_up_on_what_cannot_start(start, tmp_path, args, settings, message, requests):
    status, output = finish(start("tpu_vm.sh", "", args, **settings))
    assert status != 0 and message in output
    assert len(calls(tmp_path, *QUEUE, "create")) == requests
    assert not calls(tmp_path, "gatework") and not (tmp_path / "slice").exists()


def test_tpu_vm_leaves_another_s_slice_alone(start, tmp_path):
    (tmp_path / "states").write_text("ACTIVE")
    status, output = finish(start("tpu_vm.sh", "0"))
    assert status == 2 and "exists already" in output
    assert not calls(tmp_path, *QUEUE, "delete")


def test_tpu_vm_says_when_it_cannot_delete_the_slice(start):
    status, output = finish(start("tpu_vm.sh", "0", QUEUE="offline"))
    assert status == 1 and "may still be billed" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_tpu_vm_deletes_the_slice_when_it_is_interrupted(start, tmp_path, number):
    script = start("tpu_vm.sh", "", QUEUE="WAITING_FOR_RESOURCES", POLL_SECONDS="0.1")
    wait_for(lambda: len(calls(tmp_path, *QUEUE, "describe")) > 2)
    script.send_signal(number)
    assert finish(script)[0] != 0
    assert not (tmp_path / "slice").exists()


def wait_for_tasks(world):
    wait_for(lambda: sum(file.stat().st_size > 0 for file in world.glob("pid.*")) == WORKERS)


@pytest.mark.parametrize("status", [0, 1, 2, 143])
def test_slurm_does_not_requeue_a_job_that_ended_in_time(start, tmp_path, status):
    assert finish(start("slurm.sbatch", str(status)))[0] == status
    assert calls(tmp_path, "gatework") == [JOINED] * WORKERS
    assert "--cpus-per-task=12" in calls(tmp_path, "srun")[0]
    assert not calls(tmp_path, "scontrol")


@pytest.mark.parametrize(("restarts", "requeues"), [("0", 1), ("100", 0)])
def test_slurm_saves_and_requeues_before_its_time_limit(start, tmp_path, restarts, requeues):
    script = (LAUNCH / "slurm.sbatch").read_text()
    directives = script[: script.index("\nset ")]  # sbatch reads none after the first command.
    assert "\n#SBATCH --requeue\n" in directives
    name = re.search(r"#SBATCH --signal=B:(\w+)@", directives)[1]
    job = start("slurm.sbatch", "wait", SLURM_RESTART_COUNT=restarts)
    wait_for_tasks(tmp_path)
    job.send_signal(signal.Signals[f"SIG{name}"])
    assert finish(job)[0] == 143
    assert calls(tmp_path, "scontrol") == [["scontrol", "requeue", "7"]] * requeues


def test_slurm_lets_a_preempted_or_cancelled_job_save(start, tmp_path):
    job = start("slurm.sbatch", "wait")
    wait_for_tasks(tmp_path)
    job.terminate()
    signal_tasks(tmp_path)
    job.wait(60)
    assert len(list(tmp_path.glob("saved.*"))) == WORKERS
    assert finish(job)[0] == 143
    assert not calls(tmp_path, "scontrol")  # After a preemption, Slurm requeues it itself.


def test_gpu_node_builds_the_cuda_image_and_runs_in_it(start, tmp_path):
    assert finish(start("gpu_node.sh", "2", DOCKER_FLAGS="--volume=/a:/a --env=B"))[0] == 2
    build, run = calls(tmp_path, "docker")
    assert {f"--file={LAUNCH}/Dockerfile", "--build-arg=ACCELERATOR=cuda", str(ROOT)} < {*build}
    *flags, image = run[: -len(TRAIN)]
    assert f"--tag={image}" in build and run[-len(TRAIN) :] == TRAIN
    assert {"--gpus=all", f"--volume={tmp_path}:{tmp_path}", "--volume=/a:/a", "--env=B"} < {*flags}


def test_the_image_gets_only_the_package():
    patterns = [line for line in (ROOT / ".dockerignore").read_text().split("\n")[1:] if line]
    assert patterns[0] == "*"
    assert {pattern[1:] for pattern in patterns if pattern.startswith("!")} == INSTALLED


@pytest.mark.parametrize("accelerator", ["cpu", "cuda", "tpu", "dev"])
def test_the_image_gets_its_accelerator_s_dependencies(accelerator):
    dockerfile = (LAUNCH / "Dockerfile").read_text().replace("\\\n", "")
    listing = re.search(r"RUN python (-c .*) > requirements.txt", dockerfile)[1]
    words = shlex.split(listing.replace("$ACCELERATOR", accelerator))
    done = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)
    if accelerator == "dev":
        assert done.returncode and "must be cpu, cuda or tpu" in done.stderr
        return
    plugin = [] if accelerator == "cpu" else [f"jax[{accelerator}]"]
    assert done.stdout.splitlines() == PROJECT["project"]["dependencies"] + plugin


def manifest(name):
    """The service account, the service, the job's spec, its pod's spec and its container."""
    account, service, job = yaml.safe_load_all((LAUNCH / f"gke_{name}.yaml").read_text())
    assert service["spec"]["selector"] == {"job-name": job["metadata"]["name"]}
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    return account, service, job["spec"], pod, container


@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_a_gke_job_s_parts_fit_together(name):
    account, service, job, pod, container = manifest(name)
    assert pod["serviceAccountName"] == account["metadata"]["name"]
    assert pod["subdomain"] == service["metadata"]["name"]
    assert job["completionMode"] == "Indexed" and job["completions"] == job["parallelism"]
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert set(mounts) == {volume["name"] for volume in pod["volumes"]}

    args = cli.parse([word.replace("$(INDEX)", "0") for word in container["args"]])
    config = configs.load(args.config)
    configs.override(config, args.overrides)
    assert args.distributed and args.workdir.startswith("gs://BUCKET/")
    assert config.data.tfds_dir.startswith(mounts["bucket"] + "/")
    (chips,) = container["resources"]["limits"].values()
    assert chips * job["completions"] == 16 and 16 % config.mesh.expert == 0


@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_a_gke_job_restarts_after_a_preemption_and_not_after_a_mistake(name):
    _, _, job, pod, _ = manifest(name)
    assert pod["restartPolicy"] == "Never"  # A failure policy needs that.
    disrupted, *others = job["podFailurePolicy"]["rules"]  # The first rule that matches decides.
    assert disrupted == {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}
    actions = {code: rule["action"] for rule in others for code in rule["onExitCodes"]["values"]}
    assert actions == {143: "Ignore", 2: "FailJob"}


def test_gke_s_gpu_pods_wait_for_each_other_and_join_the_first(tmp_path):
    _, _, job, pod, container = manifest("gpu")
    hosts = [f"gatework-{index}.{pod['subdomain']}" for index in range(job["completions"])]
    args = cli.parse([word.replace("$(INDEX)", "1") for word in container["args"]])
    assert args.coordinator_address.startswith(f"{hosts[0]}:")
    assert (args.num_processes, args.process_id) == (len(hosts), 1)
    assert [variable["name"] for variable in container["env"]] == ["INDEX"]

    # Each name resolves at the second try.
    stand_ins = 'sleep() { :; }; getent() { echo "$2"; test -e "$2" || ! touch "$2"; }; '
    *shell, script = pod["initContainers"][0]["command"]
    asked = subprocess.check_output([*shell, stand_ins + script], cwd=tmp_path, text=True)
    assert asked.split() == sorted(hosts * 2)
