"""The tutorials' data sets, by name. docs/data.md credits their authors."""

import hashlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

from minidl.data.downloads import cache_folder, download, local_copy, retrieve, unpack
from minidl.data.images import image_files
from minidl.files import FilePath


@dataclass(frozen=True)
class Part:
    """One download: a file to keep as `name`, or an archive whose `classes` go in that folder."""

    name: str
    url: str
    sha256: str | None
    classes: tuple[str, ...] = ()
    contents: str | None = None  # a `fingerprint`, for an archive with no published checksum


TENSORFLOW = "https://storage.googleapis.com/download.tensorflow.org"
ZALANDO = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
CARDS_COMMIT = "6aba6015b7a320757586ecb5a231e9dd0b22ac0a"
HORSES = {
    "horse-or-human": "e2e6f70d3d549c5dd10a57165e55af253ee66ad750403f95c0fb76bb943633a9",
    "validation-horse-or-human": "ae5fff2f4f5554791f05358108e2e05d9801b191f1896ea101402f0e7f6c32c0",
}
FASHION = {
    "train-images-idx3": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}
CATALOG = {
    "horses": [
        Part(f"horses-or-humans/{name}", f"{TENSORFLOW}/data/{name}.zip", sha, ("horses", "humans"))
        for name, sha in HORSES.items()
    ],
    "cards": [
        Part(
            "playing-cards",
            f"https://github.com/AbhibhavS/CNN-Toy-model/archive/{CARDS_COMMIT}.zip",
            None,
            ("Club", "Diamond", "Heart", "Spade"),
            contents="af657fd0e5d6019c208415a8d87cfe66e2040bdf668cc4996d52fe987902e4b1",
        )
    ],
    "flowers": [
        Part(
            "flowers/flower_photos",
            f"{TENSORFLOW}/example_images/flower_photos.tgz",
            "4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c",
            ("daisy", "dandelion", "roses", "sunflowers", "tulips"),
        )
    ],
    "fashion": [
        Part(f"fashion-mnist/{name}-ubyte.gz", f"{ZALANDO}/{name}-ubyte.gz", sha)
        for name, sha in FASHION.items()
    ],
    "faces": [
        Part(
            "olivetti/olivettifaces.mat",
            "https://ndownloader.figshare.com/files/5976027",
            "b612fb967f2dc77c9c62d3e1266e0c73d5fca46a4b8906c18e454d41af987794",
        )
    ],
}
SYSTEM_DATA = Path("/usr/share/datasets")  # where Debian's dataset-fashion-mnist installs


def fetch(name: str, folder: FilePath | None = None) -> Path:
    """The folder of the data set "horses", "cards", "flowers", "fashion" or "faces".

    A copy in `folder` or under MINIDL_DATA is used as it is. Otherwise it is downloaded, once.
    """
    if name not in CATALOG:
        raise ValueError(f"there is no data set {name!r}: choose from {', '.join(CATALOG)}")
    parts = CATALOG[name]
    top = Path(parts[0].name).parts[0]
    if folder is not None:
        given = Path(folder).expanduser()
        if not given.is_dir():
            raise FileNotFoundError(f"there is no folder {given}")
        return given / top if (given / top).is_dir() else given
    local = local_copy(top)
    for root in [local.parent, SYSTEM_DATA] if local else [SYSTEM_DATA]:
        if all((root / part.name).exists() for part in parts):
            return root / top
    cache = cache_folder()
    for part in parts:
        if not part.classes:
            retrieve(part.url, part.sha256, cache / part.name)
        elif not (cache / part.name).exists():
            _install(part, cache / part.name)
    return cache / top


def fingerprint(folder: Path) -> str:
    """One SHA-256 for the classes and contents of a folder's pictures, however it was packed."""
    lines = sorted(
        f"{path.parent.name} {hashlib.sha256(path.read_bytes()).hexdigest()}\n"
        for path in image_files(folder)
    )
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _install(part: Part, target: Path) -> None:
    """Unpack beside the target and rename, so that a folder that exists is complete."""
    archive = download(part.url, part.sha256, f"archives/{part.url.rpartition('/')[2]}")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        unpacked, ready = Path(scratch, "unpacked"), Path(scratch, "ready")
        unpack(archive, unpacked)
        found = [path for path in unpacked.rglob(part.classes[0]) if "__MACOSX" not in path.parts]
        if not found or not all(found[0].with_name(name).is_dir() for name in part.classes):
            raise OSError(f"{archive} lacks the folders {part.classes}: put them in {target}")
        ready.mkdir()
        for path in list(found[0].parent.iterdir()):
            if path.name in part.classes or path.name.startswith("LICENSE"):
                path.rename(ready / path.name)
        if part.contents and fingerprint(ready) != part.contents:
            raise OSError(f"{archive} does not hold the expected pictures: delete it and try again")
        try:
            ready.rename(target)
        except OSError:
            if not target.is_dir():  # unless another process got there first
                raise
