"""Catch names that would become the wrong classes."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Words for what a folder holds, which say nothing of what its pictures show.
CONTAINERS = {
    word + plural
    for word in ("image", "img", "mask", "label", "annotation", "data", "set", "dataset")
    for plural in ("", "s")
}


def check_spelling(names: Sequence[str]) -> None:
    """`Shirt` and `shirt` are one class typed twice. `A` and `a` may well be two."""
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).strip().rstrip(".,;")
        key = re.sub(r"(?<=\w)[\s_-]+(?=[^\W\d])", "", plain or name)
        other = seen.setdefault(key.casefold() if len(key) > 1 else key, name)
        if other != name:
            raise ValueError(
                f"the classes {other!r} and {name!r} differ only in how they are typed: spell them "
                "alike if they are one class, and otherwise rename one"
            )


def check_class_folders(root: Path, folders: Collection[tuple[str, ...]]) -> None:
    """Refuse the parts of a data set, such as train/ and test/. `folders` hold the pictures."""
    names = sorted({folder[0] for folder in folders if folder})
    words = {name: _words(name) for name in names}
    splits = {name: SPLITS[word] for name in names for word in sorted(words[name] & SPLITS.keys())}
    # One such word may name a class, as in bus, car, train.
    several = len(set(splits.values())) > 1 and 2 * len(splits) >= len(names)
    # Names that differ in nothing else: pets and validation_pets; images and test.
    subjects = {words[name].difference(SPLITS, CONTAINERS) for name in names}
    alike = len(subjects) == 1 < len(set(words.values())) and all(words.values())
    # train/ beside extra/, with the same classes in both.
    inner = [{f[1] for f in folders if f[1:] and f[0] == name} for name in names[:3]]
    mirrored = splits and len(inner) == 2 and len(inner[0] & inner[1]) > 1
    if not (several or mirrored or (alike and (splits or not any(subjects)))):
        return
    training = [name for name, split in splits.items() if split == "train"]
    advice = f"use {root / training[0]}" if training else "use one that has a folder per class"
    if tables := sorted(root.glob("*.csv")):
        advice += f", or sort the pictures into class folders by {tables[0].name}"
    raise ValueError(
        f"the folders in {root} are {', '.join(names[:8])}, which are parts of a data set and not "
        f"classes: {advice}"
    )


def _words(name: str) -> frozenset[str]:
    """In lower case: TrainingImages2017 has training and images, and testset has test and set."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z]|set$|data$)", " ", name)
    return frozenset(re.findall(r"[^\W\d_]+", spaced.lower()))
