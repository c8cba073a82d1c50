"""From config keys to objects: the task, the optimizer, and users' hooks and reporters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import keras

from hvdtrain.config.references import blamed_on, construct, is_reference, resolve
from hvdtrain.config.settings import Config, Named
from hvdtrain.data.shares import BatchShare
from hvdtrain.data.source import Field
from hvdtrain.data.splits import Splits
from hvdtrain.engine.naming import named_weights
from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.system.ranks import Ranks
from hvdtrain.tasks.supervised import Supervised

T = TypeVar("T")
BUILT_IN = {
    "cosmoflow": "hvdtrain.tasks.cosmoflow:CosmoFlow",
    "gpt": "hvdtrain.tasks.gpt:GPT",
    "pinn": "hvdtrain.tasks.pinn:Burgers",
}


@contextmanager
def precision(name: str) -> Iterator[None]:
    policy, floatx = keras.config.dtype_policy(), keras.config.floatx()
    keras.config.set_floatx("float64" if name == "float64" else "float32")
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_floatx(floatx)
        keras.config.set_dtype_policy(policy)


def _apply_precision(model: keras.Model, name: str) -> None:
    """To a model that was built before we could set the policy."""
    if name == "float64" and any(weight.dtype == "float32" for weight in model.weights):
        raise InputError(
            "precision: float64 needs float64 weights. Give Trainer a function that builds the model."
        )
    for layer in model._flatten_layers() if name.startswith("mixed") else ():
        if layer.dtype_policy.name == "float32":
            layer.dtype_policy = name


def make_task(config: Config) -> Task:
    keras.utils.set_random_seed(config.seed)
    made = config.model
    if isinstance(made, str) and not is_reference(made):
        if made not in BUILT_IN:
            hint = did_you_mean(made, BUILT_IN)
            raise InputError(
                f'model: "{made}" is not FILE.py:callable or a built-in ({", ".join(BUILT_IN)}).{hint}'
            )
        made = BUILT_IN[made]
    made = resolve(made, "model")
    if isinstance(made, keras.Model):
        _apply_precision(made, config.precision)
    elif callable(made):
        made = construct(made, config.model_args, "model_args" if config.model_args else "model")
    task = Supervised(made) if isinstance(made, keras.Model) else made
    if not isinstance(task, Task):
        raise InputError(f"model: expected a Keras model or a hvdtrain.Task, but got {type(made).__name__}.")
    if isinstance(task, Supervised):
        task.loss_setting, task.metric_settings = (
            config.loss or task.loss_setting,
            config.metrics or task.metric_settings,
        )
    elif config.loss or config.metrics:
        raise InputError(f"loss, metrics: the task {type(task).__name__} brings its own. Remove these keys.")
    return task


def build_task(task: Task, fields: Mapping[str, Field]) -> None:
    with blamed_on("model: building it for the data failed"):
        task.build(fields)
    if not isinstance(getattr(task, "model", None), keras.Model) or not task.model.weights:
        raise InputError(
            f"model: {type(task).__name__} has no model with weights. Set self.model in __init__ or build, "
            f"and give it a keras.Input or call it once."
        )


def open_splits(
    config: Config, task: Task, ranks: Ranks, schema: dict[str, Any] | None = None, targets: bool = True
) -> Splits:
    share = BatchShare(config.batch_size, config.micro_batch_size, config.exact, ranks.size, ranks.rank)
    own_reader = task.open if type(task).open is not Task.open else None
    return Splits(config.data, config.seed, share, ranks, own_reader, schema, targets)


def require_batch_fits(config: Config, ranks: int) -> None:
    if ranks > config.batch_size:
        raise InputError(
            f"batch_size: {config.batch_size} is the global batch, too small for {ranks} ranks. Raise "
            "it, or use fewer."
        )
    most_per_pass = config.micro_batch_size or config.batch_size
    if config.sync_batchnorm and most_per_pass * ranks < config.batch_size:
        raise InputError(
            "sync_batchnorm needs the whole batch in one pass. Add ranks, or raise micro_batch_size."
        )


def _optimizer_class(name: str) -> Any:
    known = {found.lower(): kind for found, kind in vars(keras.optimizers).items() if isinstance(kind, type)}
    if name.lower() not in known:
        raise InputError(f'optimizer: Keras has no "{name}".{did_you_mean(name, known)}')
    return known[name.lower()]


def make_optimizer(config: Config, model: keras.Model) -> keras.Optimizer:
    named, arguments = config.optimizer, config.optimizer.arguments
    decays_all = arguments.pop("decay_all", False)
    if (betas := arguments.pop("betas", None)) is not None:
        if not isinstance(betas, list | tuple) or len(betas) != 2:
            raise InputError(
                f"optimizer.betas: expected two numbers, such as [0.9, 0.99], but got {betas!r}."
            )
        arguments |= {"beta_1": betas[0], "beta_2": betas[1]}
    if "lr" in arguments:
        raise InputError("optimizer.lr: unknown key. Use optimizer.learning_rate, or schedule.value.")
    if isinstance(arguments.get("learning_rate"), int):
        arguments["learning_rate"] = float(arguments["learning_rate"])
    is_name = isinstance(named.name, str) and not is_reference(named.name)
    made = _optimizer_class(named.name) if is_name else resolve(named.name, "optimizer")
    if isinstance(made, keras.Optimizer):
        optimizer = type(made).from_config(made.get_config())  # Its state must come from the run alone.
        vars(optimizer).update(
            {key: value for key, value in vars(made).items() if key.startswith("_exclude_from")}
        )
    else:
        optimizer = construct(made, arguments, "optimizer")
    if not isinstance(optimizer, keras.Optimizer) or isinstance(
        optimizer, keras.optimizers.LossScaleOptimizer
    ):
        raise InputError(
            "optimizer: expected a plain Keras optimizer. For loss scaling set precision: mixed_float16."
        )
    if optimizer.gradient_accumulation_steps:
        raise InputError(
            "optimizer.gradient_accumulation_steps: use micro_batch_size, which keeps schedules right."
        )
    if not isinstance(optimizer._learning_rate, keras.Variable):
        raise InputError("optimizer: give the learning rate's course as `schedule`, not as a Keras schedule.")
    if not model.trainable_weights:
        raise InputError("model: it has no trainable weights. Is every layer frozen?")
    if not decays_all and not hasattr(optimizer, "_exclude_from_weight_decay"):
        # Attention's biases have two axes.
        spared = [
            weight for weight in named_weights(model).values() if weight.ndim < 2 or weight.name == "bias"
        ]
        optimizer.exclude_from_weight_decay(var_list=spared)
    optimizer.build(model.trainable_weights)
    return optimizer


def make_plugins(entries: list[Named], kind: type[T], key: str) -> list[T]:
    plugins: list[Any] = []
    for entry in entries:
        found = resolve(entry.name, key)
        plugins.append(
            found
            if isinstance(found, kind) or not callable(found)
            else construct(found, entry.arguments, key)
        )
        if not isinstance(plugins[-1], kind):
            raise InputError(f"{key}: {entry.name} should be a hvdtrain.{kind.__name__}, or return one.")
    return plugins
