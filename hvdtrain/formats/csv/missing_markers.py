"""What people and programs write in a cell for a missing value."""

NO_CLASS = frozenset({"", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"})  # Never a class's name.
NO_WORD = NO_CLASS | {"n/a", "<NA>", "\\N", "?"}  # Under data.missing. "None" and "-" are often categories.
_NO_NUMBER = {marker.lower() for marker in NO_WORD} | {"none", "#na", "-nan", ".", "-", "--"}
# For Arrow, which matches capitals too.
NO_NUMBER_SPELLINGS = sorted(NO_WORD | _NO_NUMBER | {"None", "NAN"})


def is_missing_number(cell: str) -> bool:
    return cell.lower() in _NO_NUMBER
