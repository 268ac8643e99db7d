"""Where the datasets of the bundled configs are published, and the SHA-256 of each file."""

from typing import NamedTuple


class File(NamedTuple):
    """A published file. `members` are taken out of an archive; without any, it is used whole."""

    name: str
    url: str
    sha256: str
    members: tuple[str, ...] = ()


def _under(folder: str, checksums: dict[str, str]) -> list[File]:
    return [File(name, f"{folder}/{name}", sha256) for name, sha256 in checksums.items()]


_GITHUB = "https://raw.githubusercontent.com"

DATASETS = {
    "ag_news": [
        File(
            "ag_news_csv.tar.gz",
            "https://drive.google.com/uc?export=download&id=0Bz8a_Dbh9QhbUDNpeUdjb0wxRms",
            "4e2fc37d369e6e317a8b62d0d2f11d379f8c3dde60c07c35a46b069a246498ad",
            ("ag_news_csv/train.csv", "ag_news_csv/test.csv"),
        )
    ],
    "cifar10": [
        File(
            "cifar-10-binary.tar.gz",
            "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            (
                "cifar-10-batches-bin/batches.meta.txt",
                "cifar-10-batches-bin/test_batch.bin",
                *(f"cifar-10-batches-bin/data_batch_{number}.bin" for number in range(1, 6)),
            ),
        )
    ],
    "fashion_mnist": _under(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        {
            "t10k-images-idx3-ubyte.gz": (
                "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"
            ),
            "t10k-labels-idx1-ubyte.gz": (
                "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"
            ),
            "train-images-idx3-ubyte.gz": (
                "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"
            ),
            "train-labels-idx1-ubyte.gz": (
                "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"
            ),
        },
    ),
    "imdb": _under(
        "http://ai.stanford.edu/~amaas/data/sentiment",
        {"aclImdb_v1.tar.gz": "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe"},
    ),
    "multi30k": _under(
        f"{_GITHUB}/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw",
        {
            "test_2016_flickr.de.gz": (
                "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8"
            ),
            "test_2016_flickr.en.gz": (
                "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9"
            ),
            "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
            "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
            "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
            "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
        },
    ),
    "rotten_tomatoes": _under(
        f"{_GITHUB}/yoonkim/CNN_sentence/23e0e1f7355705bb083043fda05c031b15acb38c",
        {
            "rt-polarity.neg": "4ace77d558c3714723843f1d65b60c01e3417b208180f0728808d76ad0eeeaca",
            "rt-polarity.pos": "2da124ec187a9d5a29c9f04e91c540e02baed5af8868f550a26bd6fd4dbf8bf0",
        },
    ),
    "squad": _under(
        "https://rajpurkar.github.io/SQuAD-explorer/dataset",
        {
            "dev-v1.1.json": "95aa6a52d5d6a735563366753ca50492a658031da74f301ac5238b03966972c9",
            "train-v1.1.json": "3527663986b8295af4f7fcdff1ba1ff3f72d07d61a20f487cb238a6ef92fd955",
        },
    ),
    "sst2": [
        File(
            "SST-2.zip",
            "https://dl.fbaipublicfiles.com/glue/data/SST-2.zip",
            "d67e16fb55739c1b32cdce9877596db1c127dc322d93c082281f64057c16deaa",
            ("SST-2/train.tsv", "SST-2/dev.tsv"),
        )
    ],
}

# TFDS builds these from the same files, but needs TensorFlow for most of them.
FOR_TFDS = {
    "ag_news_subset": "ag_news",
    "cifar10": "cifar10",
    "fashion_mnist": "fashion_mnist",
    "glue/sst2": "sst2",
    "imdb_reviews/plain_text": "imdb",
    "squad/v1.1": "squad",
}
