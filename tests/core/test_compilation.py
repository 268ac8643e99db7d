"""The compilation cache is on by default, private and bounded; and how the command starts."""

import os
import stat
import subprocess
import sys

import pytest
from helpers import REFERENCE, start_command

from gatework import compilation

_USE = (
    "import jax; from gatework import compilation; compilation.use_cache(); "
    "print(jax.config.values['jax_compilation_cache_dir'])"
)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


def test_a_second_process_compiles_nothing_and_a_damaged_cache_changes_no_answer(home):
    (texts := home / "texts.txt").write_text("a great film\n")

    def predict():
        workdir = REFERENCE / "workdir_format_1_text"
        env = {"JAX_LOG_COMPILES": "1", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        process = start_command("predict", "--workdir", workdir, texts, env=env)
        answers, log = process.communicate()
        assert process.returncode == 0, log
        return answers, log.count("Finished XLA compilation") - log.count("cache hit")

    answers, compiled = predict()
    assert compiled > 0
    assert stat.S_IMODE((home / "gatework").stat().st_mode) == 0o700
    assert predict() == (answers, 0)
    for entry in (home / "gatework").iterdir():
        entry.write_bytes(entry.read_bytes()[:20])
    assert predict() == (answers, compiled)


@pytest.mark.parametrize(
    ("name", "value", "folder"),
    [("JAX_COMPILATION_CACHE_DIR", "own", "own"), ("JAX_ENABLE_COMPILATION_CACHE", "0", "None")],
)
def test_a_user_s_own_setting_stands(home, monkeypatch, name, value, folder):
    monkeypatch.setenv(name, value)
    assert subprocess.check_output([sys.executable, "-c", _USE], text=True).strip() == folder
    assert not any(home.iterdir())


def test_a_folder_that_others_could_have_written_is_refused(tmp_path, monkeypatch):
    (folder := tmp_path / "gatework").mkdir(0o755)
    assert stat.S_IMODE(compilation.private_folder(tmp_path).stat().st_mode) == 0o700
    for path, message in ((tmp_path, "can replace"), (folder, "can write")):
        path.chmod(0o777)
        with pytest.raises(PermissionError, match=message):
            compilation.private_folder(tmp_path)
        path.chmod(0o700)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/gatework").symlink_to(folder)
    with pytest.raises(PermissionError, match="user's own"):
        compilation.private_folder(tmp_path / "linked")
    monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(PermissionError, match="user's own"):
        compilation.private_folder(tmp_path)


def test_pruning_keeps_what_was_used_last_and_touches_nothing_else(tmp_path):
    for used, name in enumerate(["notes.txt", "old-cache", "b-cache", "a-cache", "empty-cache"]):
        (tmp_path / name).write_bytes(b"" if "empty" in name else b"1234")
        os.utime(tmp_path / name, (used, 0))
    compilation.prune(tmp_path, 10)
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "a-cache", "b-cache"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_command_restarts_with_huge_pages_but_a_program_that_calls_it_does_not(tmp_path):
    config = tmp_path / "config.py"
    config.write_text("import os\nraise Exception(os.environ['GLIBC_TUNABLES'])")
    env = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.perturb=0"}
    words = ["plan", "--config", config, "--devices=1"]
    hosted = ["-c", "import runpy; runpy.run_module('gatework', run_name='__main__')"]
    for start, ending in [(["-m", "gatework"], ":glibc.malloc.hugetlb=1"), (hosted, "")]:
        log = subprocess.run([sys.executable, *start, *words], env=env, capture_output=True).stderr
        assert log.decode().endswith(f"glibc.malloc.perturb=0{ending}\n")
