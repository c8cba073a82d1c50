"""The `data` section of a config."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from hvdtrain.config.section import PYTHON_OBJECT, Bytes, Count, Section

Side = Annotated[Count, Field(le=65_536)]


class CsvConfig(Section):
    """Each is worked out from the file unless it is given."""

    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header_line: Count | None = None
    columns: list[str] | None = None


class ImageConfig(Section):
    size: tuple[Side, Side] | None = None
    mode: Literal["rgb", "gray", "rgba"] | None = None
    bits: Literal[8] | None = None  # Keep only the upper half of 16-bit values.


class FeatureConfig(Section):
    """How to read one TFRecord feature."""

    dtype: str | None = None
    shape: list[Count] | None = None


def _names(value: Any) -> Any:
    if isinstance(value, list | tuple) and value:
        return [_names(item) for item in value]
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"expected a name or a list of names, but got {value!r}. Put a name in quotes")
    return str(value)


class DataConfig(Section):
    # Paths; from Python also a Source, or arrays.
    train: Any = None
    valid: Any = None
    test: Any = None
    valid_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    x: Any = None
    y: Any = None
    weight: str | None = None
    weighted_metrics: bool = True  # Whether `weight` applies to the metrics as well as to the loss.
    classes: list[str] | None = None
    missing: Literal["keep"] | None = None  # Read what NetCDF marks as missing like any other value.
    transform: Any = None
    shuffle: bool = True
    window: Annotated[Bytes, Field(gt=0)] = 256 << 20
    prefetch: bool = True
    memory: Annotated[Bytes, Field(gt=0)] = 1 << 30
    readers: Annotated[Count, Field(le=1024)] = 4
    cache: Bytes = 0
    stage: str | None = None
    replay: bool = True  # Whether a resumed `fit` reads past what its pipeline had already given.
    csv: CsvConfig = CsvConfig()
    image: ImageConfig = ImageConfig()
    features: dict[str, FeatureConfig] = Field(default_factory=dict)

    @field_validator("x", "y")
    @classmethod
    def _check_names(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): _names(names) for key, names in value.items()}
        return None if value is None else _names(value)

    @field_validator("train", "valid", "test")
    @classmethod
    def _check_files(cls, value: Any) -> Any:
        if isinstance(value, int | float):
            raise ValueError("expected files. To hold out a share of the training data, use valid_fraction")
        if isinstance(value, list | tuple) and all(isinstance(item, str | os.PathLike) for item in value):
            return [str(Path(item).absolute()) for item in value]
        if isinstance(value, str) and value.startswith(PYTHON_OBJECT):
            return value
        return str(Path(value).absolute()) if isinstance(value, str | os.PathLike) else value

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.valid is not None and self.valid_fraction is not None:
            raise ValueError("give valid or valid_fraction, not both")
        return self
