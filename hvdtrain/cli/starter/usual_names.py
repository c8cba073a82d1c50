"""The names that people give to inputs and targets."""

from collections.abc import Iterable

INPUT_WORDS = ("x", "images", "image", "imgs", "img", "features", "inputs", "input", "scans", "scan")
MASK_WORDS = ("masks", "mask", "labels", "label", "seg", "segmentations", "segmentation", "annotations", "gt")
TARGET_WORDS = ("y", "target", "targets", *MASK_WORDS, "cls", "class", "outputs", "output")


def first_named(names: Iterable[str], words: Iterable[str]) -> str | None:
    """Returns the name that equals the earliest word, in any capitals and in any HDF5 group."""
    by_word = {name.rpartition("/")[2].lower(): name for name in names}
    return next((by_word[word] for word in words if word in by_word), None)
