"""The settings of a run. docs/config.md describes each key."""

import os
import signal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from hvdtrain.config.data_settings import DataConfig
from hvdtrain.config.limits import MOST_BATCH_SIZE, MOST_THREADS
from hvdtrain.config.schedule import ScheduleConfig
from hvdtrain.config.section import PYTHON_OBJECT, Amount, AsList, Bytes, Count, Seconds, Section
from hvdtrain.config.units import parse_duration
from hvdtrain.redaction import remember_secrets


def _steps_or_duration(value: Any) -> int | str:
    if isinstance(value, str) and not value.strip().isdigit():
        parse_duration(value)
        return value
    is_number = isinstance(value, str | int | float) and not isinstance(value, bool)
    has_fraction = isinstance(value, float) and not value.is_integer()
    if not is_number or has_fraction or int(value) < 1:
        raise ValueError(f"expected a number of steps or a duration such as 15m, but got {value!r}")
    return int(value)


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expands a leading ~. Unlike Path.expanduser, it leaves a name such as ~draft as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def _absolute(value: Any) -> Any:
    return str(expand_home(value).absolute()) if isinstance(value, str | os.PathLike) else value


Interval = Annotated[int | str, BeforeValidator(_steps_or_duration)]
Location = Annotated[str, BeforeValidator(_absolute)]


class Named(Section):
    """A name (from Python also an object) with keyword arguments. The name alone will do."""

    model_config = ConfigDict(extra="allow")
    name: Any

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        if isinstance(value, Named):
            return value
        if isinstance(value, dict):
            return {"name": None, **value}
        return {"name": value}

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class PermanentConfig(Section):
    every_steps: Count | None = None
    every_epochs: Count | None = None
    from_epoch: Count | None = None
    archive: Location | None = None

    @model_validator(mode="after")
    def _has_interval(self) -> Self:
        if not (self.every_steps or self.every_epochs):
            raise ValueError("give every_steps or every_epochs")
        return self


class CheckpointConfig(Section):
    every: Interval | None = None
    keep: Count = 3
    background: bool = True
    copy_up_to: Bytes = 64 << 20
    permanent: PermanentConfig | None = None


class StopConfig(Section):
    step: Count | None = None
    after: Seconds | None = None
    signals: Annotated[list[str], AsList] = Field(default_factory=lambda: ["USR1"])

    @field_validator("signals")
    @classmethod
    def _catchable(cls, names: list[str]) -> list[str]:
        names = [name.upper().removeprefix("SIG") for name in names]
        for name in names:
            if f"SIG{name}" not in signal.Signals.__members__ or name in ("KILL", "STOP"):
                raise ValueError(f"{name} is not a signal that can be caught. Try USR1 or USR2")
        return names


class EveryConfig(Section):
    every: Count | None = None


class TesterConfig(EveryConfig):
    predictions: bool = False


class BestConfig(Section):
    metric: str = "valid_loss"
    mode: Literal["auto", "min", "max"] = "auto"


class EarlyStoppingConfig(Section):
    patience: Count | None = None
    min_delta: Amount = 0
    target: float | None = None


class InSearchConfig(Section):
    """The settings that a search gives to its trials."""

    folder: Location
    prune_after: Count | None = None


class InitFromConfig(Section):
    path: Location
    checkpoint: Literal["last", "best"] = "last"
    freeze: Annotated[list[str], AsList] = Field(default_factory=list)
    skip: Annotated[list[str], AsList] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | os.PathLike) else value


class WatchdogConfig(Section):
    timeout: Seconds | None = 60.0
    stall: Seconds | None = 3600.0
    drift_every: Count | None = 1000


class RollbackConfig(Section):
    most: Count = 3
    spike: Annotated[float, Field(gt=1)] | None = None  # A loss of so many times the recent median.
    over: Annotated[Count, Field(le=10_000)] = 50  # The steps of that median.
    # These steps are skipped too, since the harm shows a step late.
    steps_before: Annotated[int, Field(ge=0, strict=True)] = 1

    @model_validator(mode="before")
    @classmethod
    def _from_true(cls, value: Any) -> Any:
        return {} if value is True else value


class ProfileConfig(Section):
    first: Count
    last: Count

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.last < self.first:
            raise ValueError("`last` comes before `first`")
        return self


class MailConfig(Section):
    to: Annotated[list[str], AsList, Field(min_length=1)]
    host: str
    port: Annotated[Count, Field(le=65535)] | None = None
    security: Literal["starttls", "tls", "none"] = "starttls"
    sender: str | None = None
    user: str | None = None
    password_env: str = "HVDTRAIN_MAIL_PASSWORD"
    ca_file: Location | None = None
    attach: Annotated[list[Literal["report", "tensorboard"]], AsList] = Field(default=["report"])

    @model_validator(mode="before")
    @classmethod
    def _no_password(cls, value: Any) -> Any:
        if isinstance(value, dict) and "password" in value:
            raise ValueError(
                "a config is copied into the run folder. Put the password in $HVDTRAIN_MAIL_PASSWORD"
            )
        return value

    @model_validator(mode="after")
    def _no_clear_login(self) -> Self:
        if self.user and self.security == "none":
            raise ValueError("logging in needs security: starttls or tls")
        return self


class NotifyConfig(Section):
    mail: MailConfig | None = None
    apprise_env: str | None = None
    when: Annotated[list[Literal["finish", "failure", "stop", "test"]], AsList] = Field(
        default=["finish", "failure", "stop"]
    )
    every: Interval | None = None
    timeout: Seconds = 20.0


class Config(Section):
    run_dir: Location
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    model: Any
    model_args: dict[str, Any] = Field(default_factory=dict)
    loss: Named | None = None
    loss_weights: dict[str, float] | list[float] | None = None
    class_weight: dict[str, Amount] | None = None
    metrics: Annotated[list[Named], AsList] = Field(default_factory=list)
    data: DataConfig = DataConfig()
    batch_size: Annotated[Count, Field(le=MOST_BATCH_SIZE)]
    micro_batch_size: Count | Literal["auto"] | None = None
    recompute: bool = False
    epochs: Count | None = None
    steps: Count | None = None
    optimizer: Named = Named(name="adam")
    schedule: ScheduleConfig = ScheduleConfig()
    clip_norm: Annotated[float, Field(gt=0)] | None = None
    max_skipped: Count = 20
    rollback: RollbackConfig | None = None
    init_from: InitFromConfig | None = None
    validation: EveryConfig = EveryConfig()
    tester: TesterConfig | None = None
    best: BestConfig = BestConfig()
    early_stopping: EarlyStoppingConfig | None = None
    in_search: InSearchConfig | None = None
    checkpoint: CheckpointConfig = CheckpointConfig()
    stop: StopConfig = StopConfig()
    accept_changes: bool = False
    hooks: Annotated[list[Named], AsList] = Field(default_factory=list)
    callbacks: Annotated[list[Named], AsList] = Field(default_factory=list)
    reporters: Annotated[list[Named], AsList] = Field(default_factory=list)
    log_every: Count = 10
    verbosity: Literal["quiet", "normal", "verbose"] = "normal"
    tensorboard: bool = True
    profile: ProfileConfig | None = None
    notify: NotifyConfig | None = None
    backend: Literal["auto", "horovod", "mpi"] = "auto"
    precision: Literal["float32", "mixed_bfloat16", "mixed_float16", "float64"] = "float32"
    allow_cpu: bool = False  # Whether a job that was granted GPUs may train without them.
    exact: bool = False
    deterministic: bool = False
    sync_batchnorm: bool = True
    compression: Literal["bfloat16"] | None = None
    shared_update: Literal["auto", True, False] = "auto"
    overlap: Literal["auto", True, False] = "auto"
    xla: Literal["auto", "trial", True, False] = "auto"
    threads: Annotated[Count, Field(le=MOST_THREADS)] | None = None
    watchdog: WatchdogConfig = WatchdogConfig()

    @model_validator(mode="before")
    @classmethod
    def _keras_schedule_to_optimizer(cls, values: Any) -> Any:
        """Moves a Keras schedule to the optimizer's `learning_rate`, since the optimizer follows it."""
        schedule = values.get("schedule") if isinstance(values, dict) else None
        name = schedule.get("name") if isinstance(schedule, dict) else schedule
        if not (callable(name) or (isinstance(name, str) and (name[:1].isupper() or ":" in name))):
            return values
        optimizer = dict(Named.model_validate(values.get("optimizer", {})))
        if "learning_rate" in optimizer:
            raise ValueError("optimizer.learning_rate and the schedule both give the rate. Remove one")
        rate = schedule if isinstance(schedule, dict) else {"name": schedule}
        return values | {"optimizer": optimizer | {"learning_rate": rate}, "schedule": {}}

    @model_validator(mode="before")
    @classmethod
    def _remember_secrets(cls, values: Any) -> Any:
        """Notes the secrets in the settings before the checks run, since their messages quote values."""
        remember_secrets(_words_in(values))
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("give the length of the run as either `epochs` or `steps`")
        if self.exact and self.micro_batch_size is None:
            raise ValueError("exact: true needs a micro_batch_size, the unit of work that ranks share out")
        if self.exact and (self.compression or self.xla == "trial"):
            raise ValueError("exact: true cannot go with compression or xla: trial")
        if self.recompute and self.xla in (True, "trial"):
            raise ValueError("recompute: true cannot go with XLA, which would merge the two computations")
        if "learning_rate" in self.optimizer.arguments and (
            self.schedule.value is not None or self.schedule.values
        ):
            raise ValueError("optimizer.learning_rate and the schedule both give the rate. Remove one")
        return self

    @field_validator("class_weight", mode="before")
    @classmethod
    def _by_class(cls, weights: Any) -> Any:
        if isinstance(weights, list | tuple):
            weights = dict(enumerate(weights))
        return (
            {str(name): weight for name, weight in weights.items()} if isinstance(weights, dict) else weights
        )

    @field_validator("optimizer")
    @classmethod
    def _adam_unless_named(cls, optimizer: Named) -> Named:
        return optimizer.model_copy(update={"name": optimizer.name or "adam"})

    @property
    def most_per_pass(self) -> int | None:
        """Returns the micro-batch size. `auto` counts as 1 until the run has put a number in its place."""
        return 1 if self.micro_batch_size == "auto" else self.micro_batch_size

    @property
    def thread_count(self) -> int | None:
        """Returns the threads to use, which for an exact run default to 1.

        Sums inside an op depend on the threads, so an exact run cannot size them to the machine.
        """
        if self.threads is None and self.exact:
            return 1
        return self.threads

    def plain(self) -> dict[str, Any]:
        """Returns the settings as YAML and JSON can hold them; a Python object is named, not stored."""
        return {name: plain(value) for name, value in self}


def _words_in(value: Any) -> Any:
    """Returns settings without their objects, since an object may be a mapping that reads a file per key."""
    if isinstance(value, Section | dict):
        return {key: _words_in(item) for key, item in dict(value).items()}
    if isinstance(value, list | tuple):
        return [_words_in(item) for item in value]
    return value if isinstance(value, str | int) else None


def plain(value: Any) -> Any:
    """Returns `value` as YAML and JSON can hold it."""
    if isinstance(value, Section):
        value = dict(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) == ():
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    return PYTHON_OBJECT + getattr(value, "__name__", type(value).__name__)


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings under their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
