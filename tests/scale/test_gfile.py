"""With TensorFlow installed, epath opens gs:// with its `GFile`, which is no standard stream."""

import gzip
import io
import os
import struct
import tarfile
import types

import pytest
from etils import epath
from etils.epath import backend, gpath
from helpers import REFERENCE

from convs2s.fairseq import checkpoint
from gatework import storage
from gatework.data import records, textfiles, tfrecords
from skim.data import corpora, vectors

BUCKET = "gs://bucket"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Makes gs://bucket a local folder, behind a stand-in for TensorFlow. Nothing is sent."""

    def local(url):
        return tmp_path / url.removeprefix(BUCKET).lstrip("/")

    class GFile:
        """Has part of what the real class has, which lacks `readable` and `readinto`."""

        def __init__(self, url, mode):
            self._file = local(url).open(mode)

        def __enter__(self):
            return self

        def __exit__(self, *exception):
            self._file.close()

        def read(self, n=-1):
            return self._file.read(n)

        def write(self, contents):
            self._file.write(contents)

        def seek(self, offset, whence=0):
            self._file.seek(offset, whence)

        def tell(self):
            return self._file.tell()

    def stat(url):
        return types.SimpleNamespace(
            is_directory=local(url).is_dir(), length=local(url).stat().st_size, mtime_nsec=0
        )

    gfile = types.SimpleNamespace(
        GFile=GFile,
        exists=lambda url: local(url).exists(),
        isdir=lambda url: local(url).is_dir(),
        listdir=lambda url: os.listdir(local(url)),
        stat=stat,
    )
    tensorflow = types.SimpleNamespace(
        io=types.SimpleNamespace(gfile=gfile),
        errors=types.SimpleNamespace(NotFoundError=FileNotFoundError),
    )
    monkeypatch.setattr(type(backend.tf_backend), "tf", tensorflow)
    # epath's own choice of a backend would ask Google what kind of bucket this is.
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setitem(gpath._PREFIX_TO_BACKEND, "gs", backend.tf_backend)
    return epath.Path(BUCKET)


@pytest.mark.parametrize(("name", "pack"), [("a.csv", bytes), ("a.csv.gz", gzip.compress)])
def test_text_is_read(bucket, name, pack):
    (bucket / name).write_bytes(pack("text,label\r\ncafé,1\r\n".encode()))
    assert list(textfiles.lines(bucket / name)) == ["text,label\r\n", "café,1\r\n"]
    rows = records.read(bucket / name, ["text"], "utf-8", "")
    assert list(rows) == [(2, {"text": "café", "label": "1"})]


def test_word_vectors_are_read(bucket):
    (bucket / "glove.txt").write_text("film 1 2\n")
    found = vectors.read_glove(f"{BUCKET}/glove.txt", 2, {"film": 1}, 0)
    assert found["film"].tolist() == [1, 2]


def test_an_archive_is_read(bucket, tmp_path):
    with tarfile.open(tmp_path / "aclImdb_v1.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("aclImdb/train/pos/1_9.txt")
        member.size = 4
        archive.addfile(member, io.BytesIO(b"Fine"))
    (example,) = corpora.READERS["imdb"](bucket)["train"]
    assert (example.text, example.label) == ("Fine", "pos")


def test_tfrecords_are_read(bucket):
    parts = [struct.pack("<Q", 6), b"record"]
    framed = b"".join(part + struct.pack("<I", tfrecords._checksum(part)) for part in parts)
    (bucket / "shard").write_bytes(framed * 2)
    assert list(tfrecords._records(bucket / "shard")) == [b"record", b"record"]


@pytest.mark.parametrize("name", ["checkpoint.pt", "checkpoint_legacy.pt"])
def test_a_fairseq_checkpoint_is_read(bucket, name):
    pytest.importorskip("torch", reason="needs the extra 'fairseq'")
    file = epath.Path(REFERENCE / "convs2s" / name)
    (bucket / "model.pt").write_bytes(file.read_bytes())
    assert checkpoint.read(bucket / "model.pt").settings == checkpoint.read(file).settings


def test_a_file_is_copied(bucket):
    (bucket / "a").write_bytes(b"rows")
    storage.copy_file(bucket / "a", bucket / "b")
    assert (bucket / "b").read_bytes() == b"rows"
