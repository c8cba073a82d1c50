"""Values are never converted, so a variable must have one unit in all the files of a run."""

import re

from hvdtrain.data.files.index import Index
from hvdtrain.formats.schema import Schema

_OTHER_SPELLINGS = {
    r"(deg(rees?)?[ _]?)?([Kk]elvins?|K)": "K",
    r"(deg(rees?)?[ _]?|°)(C|[Cc]elsius)|[Cc]elsius": "degC",
    r"(deg(rees?)?[ _]?|°)(F|[Ff]ahrenheit)": "degF",
    r"degrees?_?(N|north)": "degN",
    r"degrees?_?(E|east)": "degE",
    r"degrees?": "deg",
    r"met(er|re)s?": "m",
    r"sec(ond)?s?": "s",
    r"hours?|hr": "h",
    r"days?": "d",
    r"[Pp]ascals?": "Pa",
    r"mb|mbar|millibars?": "hPa",
    r"percent": "%",
    r"dimensionless|unitless|none|\(0 ?- ?1\)|~": "1",
}


def _spelled_plainly(units: str) -> list[tuple[str, int]]:
    """Returns the factors with their powers, which `m/s`, `m s-1` and `m s**-1` have in common."""
    for spellings, usual in _OTHER_SPELLINGS.items():
        units = re.sub(rf"(?<![A-Za-z])({spellings})(?![A-Za-z])", usual, units)
    factors = []
    for slash, word in re.findall(r"(/?) *([^ /*]+)", re.sub(r"\*\*|\^|(?<=\d)\.0\b", "", units)):
        powered = re.fullmatch(r"(\D+?)(-?\d+)", word)
        name, power = (powered[1], int(powered[2])) if powered else (word, 1)
        factors.append((name, -power if slash else power))
    return sorted(factor for factor in factors if factor[0] != "1")


def common_units(index: Index, schema: Schema, key: str) -> dict[str, str]:
    """Returns the units by variable. `schema` has those of the training data, if that is known."""
    first = {name: (units, "the training data") for name, units in schema.units.items()}
    for info, path in zip(index.infos, index.first_paths, strict=True):
        for name, units in info.units.items():
            first_units, place = first.setdefault(name, (units, path))
            if units != first_units and _spelled_plainly(units) != _spelled_plainly(first_units):
                schema.rules.refuse(
                    f'{key}: "{name}" is in {first_units} in {place} and in {units} in {path}. Convert one '
                    "of them, or mend its `units` if they mean the same."
                )
                return {}
    return {name: units for name, (units, _) in first.items()}
