"""Scatters garments over noisy backgrounds of many sizes, and writes each scene with its mask."""

import gzip
from pathlib import Path

import numpy as np
from PIL import Image

SOURCE = Path("/usr/share/datasets/fashion-mnist")
FOLDER = Path(__file__).parents[2] / "data" / "scenes"
SCENES, SIDE = 600, 28
KINDS = [1, 2, 1, 1, 1, 3, 1, 3, 4, 3]  # For each of Fashion-MNIST's classes: top, trousers, shoe or bag.


def read(name: str, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress((SOURCE / name).read_bytes()), np.uint8, offset=header_bytes)


if __name__ == "__main__":
    garments = read("train-images-idx3-ubyte.gz", 16).reshape(-1, SIDE, SIDE)
    labels = read("train-labels-idx1-ubyte.gz", 8)
    rng = np.random.default_rng(0)
    unused = iter(rng.permutation(len(garments)))
    for name in ("images", "masks"):
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
    for number in range(SCENES):
        height, width = rng.integers(64, 160, 2)
        scene = rng.integers(0, 50, (height, width), np.uint8)
        mask = np.zeros_like(scene)
        for _ in range(height * width // 2000):
            garment = next(unused)
            top, left = rng.integers(0, [height - SIDE, width - SIDE])
            box, is_cloth = np.s_[top : top + SIDE, left : left + SIDE], garments[garment] > 20
            scene[box][is_cloth] = garments[garment][is_cloth]
            mask[box][is_cloth] = KINDS[labels[garment]]
        Image.fromarray(scene).save(FOLDER / "images" / f"{number:04}.jpg", quality=95)
        Image.fromarray(mask).save(FOLDER / "masks" / f"{number:04}.png")
