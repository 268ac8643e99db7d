"""Named datasets arrive by themselves. All of them come from a server on loopback here."""

import functools
import hashlib
import http.server
import importlib.util
import io
import os
import re
import shutil
import tarfile
import threading
import zipfile

import numpy as np
import pytest
from helpers import shared

import gatework
from gatework import task as tasks
from gatework.data import catalogue, prepared, sources


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder that the server serves."""
    (folder := tmp_path / "mirror").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("GATEWORK_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "data [1]"))
        yield folder
        server.shutdown()


def publish(mirror, monkeypatch, name, members):
    """Puts a small archive in the place of a dataset's real one."""
    (file,), contents = catalogue.DATASETS[name], io.BytesIO()
    if file.name.endswith(".zip"):
        with zipfile.ZipFile(contents, "w") as archive:
            for member, data in members.items():
                archive.writestr(member, data)
    else:
        with tarfile.open(fileobj=contents, mode="w:gz") as archive:
            for member, data in members.items():
                (entry := tarfile.TarInfo(member)).size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    (mirror / name).mkdir()
    (mirror / name / file.name).write_bytes(contents.getvalue())
    file = file._replace(sha256=hashlib.sha256(contents.getvalue()).hexdigest())
    monkeypatch.setitem(catalogue.DATASETS, name, [file])
    return mirror / name / file.name


def open_data(name, **fields):
    config = gatework.config.load(name)
    config.data.update(fields)
    return tasks.find(config).open_data(config, None)


def sst2(mirror, monkeypatch):
    table = b"sentence\tlabel\nfine film\t1\ndull film\t0\n"
    members = {"SST-2/train.tsv": table, "SST-2/dev.tsv": table, "../outside": b""}
    return publish(mirror, monkeypatch, "sst2", members)


def test_a_dataset_is_fetched_once_and_only_its_members_are_unpacked(mirror, monkeypatch, tmp_path):
    served = sst2(mirror, monkeypatch)
    assert open_data("skim/sst2").dataset.classes == ["negative", "positive"]
    served.unlink()
    assert open_data("skim/sst2").inputs("val") == ["fine film", "dull film"]
    files = [path.name for path in tmp_path.rglob("*") if path.is_file()]
    assert sorted(files) == ["dev.tsv", "train.tsv"]


def test_cifar10(mirror, monkeypatch):
    (file,), pixels = catalogue.DATASETS["cifar10"], np.arange(3072).astype(np.uint8)
    members = dict.fromkeys(file.members, b"\1" + pixels.tobytes() + b"\0" + bytes(3072))
    publish(mirror, monkeypatch, "cifar10", members | {file.members[0]: b"airplane\nbird\n\n"})
    data = open_data("vmoe/cifar10", val_fraction=0.0)
    assert data.record.assets["classes.json"] == b'["airplane", "bird"]'
    assert [len(data.splits[name]) for name in ("train", "test")] == [10, 2]
    image, label = data.splits["test"][0]
    assert (label, image.shape, image[1, 2].tolist()) == (1, (32, 32, 3), [34, 34, 34])


def test_failures_say_what_to_put_where_and_leave_nothing(mirror, monkeypatch, tmp_path):
    served, folder = sst2(mirror, monkeypatch), tmp_path / "data [1]" / "published" / "sst2"
    whole, by_hand = (
        served.read_bytes(),
        re.escape(f"Put these in {folder}: SST-2.zip from https://dl."),
    )
    served.write_bytes(whole[:-1])
    with pytest.raises(ValueError, match=f"checksum of SST-2.zip does not match.*{by_hand}"):
        open_data("skim/sst2")
    monkeypatch.setenv("GATEWORK_MIRROR", (tmp_path / "absent").as_uri())
    with pytest.raises(ValueError, match=f"Cannot download.*{by_hand}"):
        open_data("skim/sst2")
    assert not (tmp_path / "data [1]").exists()
    folder.mkdir(parents=True)
    (folder / "SST-2.zip").write_bytes(whole)
    assert len(open_data("skim/sst2").inputs("train")) == 2
    with pytest.raises(ValueError, match=r"download:sst is not one of.*Did you mean sst2"):
        open_data("skim/sst2", path="download:sst")


def test_the_real_multi30k_has_the_catalogue_s_checksums(mirror):
    shutil.copytree(shared("data/multi30k"), mirror / "multi30k")
    path = sources.located(gatework.config.load("convs2s/multi30k").data.path, "")
    assert len(list(sources.existing(path).iterdir())) == 6


def test_tfds_builds_what_the_catalogue_lacks(mirror, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setenv("TFDS_DATA_DIR", str(mirror.parent / "built"))
    (mirror / "words.txt").write_text("one\ntwo\n")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setattr(
        "importlib.util.find_spec",
        lambda name, real=importlib.util.find_spec: name == "tensorflow" or real(name),
    )

    class Served(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, manager):
            file = manager.download(os.environ["GATEWORK_MIRROR"] + "words.txt")
            return {"train": self._generate_examples(file)}

        def _generate_examples(self, file):
            return enumerate({"text": word} for word in file.read_text().split())

    assert len(prepared.tfds_builder("served", "").as_data_source("train")) == 2
    with pytest.raises(ValueError, match=r"TFDS cannot build it.*tfds.builder\('unheard_of'"):
        prepared.tfds_builder("unheard_of", "")
    monkeypatch.delattr(tfds, "builder")
    with pytest.raises(ValueError, match=r"tfds:elsewhere:code is not prepared.*; build it with"):
        prepared.tfds_builder("elsewhere:code", "")
