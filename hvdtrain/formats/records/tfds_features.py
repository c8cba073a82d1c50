"""Reads what TensorFlow Datasets says of a feature, in the features.json beside its shards."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from hvdtrain.formats.storage.locations import exists, read_whole
from hvdtrain.formats.storage.side_files import SideFiles, side_path, stamps_beside

_SHARD = re.compile(r".*/[^/]+\.tfrecord-\d+-of-\d+")
_FEATURES = "features.json"
_MODES = {1: "gray", 3: "rgb", 4: "rgba"}


@dataclass
class TfdsFeature:
    shape: list[int] | None = None  # It has -1 for a size that varies.
    dtype: str | None = None
    encoding: str = "none"  # The values may also be "bytes" or "zlib", or the four channels of a "png".
    is_sequence: bool = False
    mode: str | None = None  # An image is decoded to this.
    is_class: bool = False
    class_names: list[str] = field(default_factory=list)


def _found(node: dict[str, Any], path: list[str]) -> tuple[dict[str, Any], list[int]]:
    """Returns the feature's description, and the lengths of the sequences that it lies in."""
    if "sequence" in node:
        inner, lengths = _found(node["sequence"]["feature"], path)
        return inner, [int(node["sequence"].get("length", -1)), *lengths]
    children = node.get("featuresDict", {}).get("features", {})
    for count in range(1, len(path) + 1):  # A name may have a slash of its own.
        if (name := "/".join(path[:count])) in children:
            return _found(children[name], path[count:])
    return ({} if path else node), []


def _sizes(described: dict[str, Any]) -> list[int]:
    return [int(size) for size in described.get("shape", {}).get("dimensions", [])]


def _labels_file(name: str) -> str:
    return f"{name.replace('/', '-')}.labels.txt"


def tfds_side_files(shard: str, names: Iterable[str]) -> SideFiles:
    """Returns the files in which `tfds_feature` looks these features up."""
    if not _SHARD.fullmatch(shard):
        return {}
    features = stamps_beside(shard, [_FEATURES])
    # A bucket that may not be listed refuses the question for any other file.
    labels = [_labels_file(name) for name in names if tfds_feature(shard, name).is_class]
    return features | stamps_beside(shard, labels)


def _class_names(path: str) -> list[str]:
    lines = read_whole(path).decode().split("\n") if exists(path) else []
    return [line.strip() for line in lines if line.strip()]


def tfds_feature(shard: str, name: str) -> TfdsFeature:
    """Returns what TFDS says of a feature, which is nothing for a file that TFDS has not written."""
    features = side_path(shard, _FEATURES)
    if not _SHARD.fullmatch(shard) or not exists(features):
        return TfdsFeature()
    node, lengths = _found(json.loads(read_whole(features)), name.split("/"))
    if "classLabel" in node and not lengths:
        return TfdsFeature(is_class=True, class_names=_class_names(side_path(shard, _labels_file(name))))
    if image := node.get("image"):
        if image.get("dtype") == "float32":
            return TfdsFeature(encoding="png")
        return TfdsFeature(mode=_MODES.get(next(reversed(_sizes(image)), -1)))
    tensor = node.get("tensor")
    if not tensor or tensor["dtype"] in ("string", "object", "str", "bytes") or len(lengths) > 1:
        return TfdsFeature()
    encoding = tensor.get("encoding", "none")
    shape = [*lengths, *_sizes(tensor)] if encoding == "none" else _sizes(tensor)
    if encoding == "none" and shape.count(-1) > 1:
        return TfdsFeature()
    return TfdsFeature(shape, tensor["dtype"], encoding, is_sequence=bool(lengths))
