"""Tells inputs from targets by the names of files and folders, for formats with one array in each file."""

from pathlib import PurePosixPath

from hvdtrain.cli.starter.draft import Draft
from hvdtrain.cli.starter.usual_names import INPUT_WORDS, MASK_WORDS, TARGET_WORDS
from hvdtrain.data.files.listing import common_folder
from hvdtrain.errors import InputError
from hvdtrain.formats.file_names import keys_named, split_name

_MOST_LOOKED_AT = 2000


def _spread(paths: list[str]) -> list[str]:
    """Takes neighbours in pairs, since an image and its mask may alternate."""
    starts = range(0, len(paths), 2 + 2 * (len(paths) // _MOST_LOOKED_AT))
    return [path for start in starts for path in paths[start : start + 2]]


def choose_array_files(paths: list[str], data: Draft) -> None:
    """Handles files of many samples each, such as x_train.npy and y_train.npy."""
    for key, words, comment in (("x", (*INPUT_WORDS, "data"), "inputs"), ("y", TARGET_WORDS, "targets")):
        counts = {word: sum(bool(split_name(path, {key: word})[0]) for path in paths) for word in words}
        word = next((word for word, count in counts.items() if 0 < count < len(paths)), None)
        if word is None and key not in data.values:
            raise InputError(
                f"Which of the files are the {comment}? Add data.{key}=WORD to the command, with a word that "
                "is in their names alone."
            )
        data.suggest(key, word, f"the files with this word in their names are the {comment}")


def choose_sample_files(paths: list[str], data: Draft) -> None:
    """Handles images and volumes, which have masks beside them or lie in a folder for each class."""
    root = common_folder(paths)
    names = [path.removeprefix(root) for path in _spread(paths)]

    def word_of_some(words: tuple[str, ...], among: list[str]) -> str | None:
        counts = {word: sum(bool(keys_named(name, {"y": word})) for name in among) for word in words}
        return next((word for word, count in counts.items() if count >= len(names) / 4), None)

    folders = {PurePosixPath(name).parent.name for name in names}
    # nnU-Net's folders are matched whole, so that imagesTs, which has no labels, is left out.
    is_nnunet = {"imagesTr", "labelsTr"} <= folders
    is_one_task = all(len(PurePosixPath(name).parts) <= 2 for name in names)
    if is_nnunet and is_one_task and data.values["train"] == [root.rstrip("/")]:
        data.values["train"] = [f"{root}imagesTr", f"{root}labelsTr"]
    if target := data.values.get("y") or ("labelsTr" if is_nnunet else word_of_some(MASK_WORDS, names)):
        others = [name for name in names if not keys_named(name, {"y": target})]
        if word := "imagesTr" if is_nnunet else word_of_some(INPUT_WORDS[1:], others):
            data.suggest("x", word, "the files with this word in their paths are the inputs")
        data.suggest("y", target, "the files with this word in their paths are the masks")
    elif len(folders) < 2:
        raise InputError(
            f"The files in {root or 'this folder'} have no targets. Sort them into a folder for each class, "
            "or add data.y=WORD to the command, with a word that is in the names of the masks."
        )
