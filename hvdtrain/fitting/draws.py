"""`tf.random` in a traced step. Its own state could not be saved, and would be alike on all ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.upstream.patching import wrapped
from hvdtrain.upstream.tensorflow_internals import is_in_loop, stateful_random_ops

# Each op's stateless twin. It takes the seed, and then the op's own arguments.
_TWINS: dict[str, Callable[..., tf.Tensor]] = {
    "random_uniform": lambda seed, shape, dtype: tf.random.stateless_uniform(shape, seed, dtype=dtype),
    "random_uniform_int": lambda seed, shape, low, high: tf.random.stateless_uniform(
        shape, seed, low, high, low.dtype
    ),
    "random_standard_normal": lambda seed, shape, dtype: tf.random.stateless_normal(shape, seed, dtype=dtype),
    "truncated_normal": lambda seed, shape, dtype: tf.random.stateless_truncated_normal(
        shape, seed, dtype=dtype
    ),
    "multinomial": lambda seed, logits, count, output_dtype: tf.random.stateless_categorical(
        logits, count, seed, output_dtype
    ),
    "random_shuffle": lambda seed, value: tf.random.experimental.stateless_shuffle(value, seed),
}


@contextmanager
def drawn_from(step_seed: tf.Tensor, run_seed: int, rank: int) -> Iterator[None]:
    """A draw inside a loop keeps its state, since it must differ from turn to turn. So does an eager one."""
    if tf.executing_eagerly():
        yield
        return
    # Of this graph alone. With it, TensorFlow numbers the ops that have no seed of their own.
    tf.random.set_seed(derive(run_seed, Purpose.MODEL, rank) % 2**31)

    def draw(
        twin: Callable[..., tf.Tensor],
        original: Callable[..., tf.Tensor],
        *arguments: Any,
        seed: int | None = 0,
        seed2: int | None = 0,
        name: str | None = None,
        **keywords: Any,
    ) -> tf.Tensor:
        if tf.executing_eagerly() or is_in_loop():
            return original(*arguments, seed=seed, seed2=seed2, name=name, **keywords)
        # Ops with one seed draw alike, which keeps an image and its mask in step.
        stream = derive(Purpose.MODEL, seed2 or 0) % 2**30
        return twin(tf.add(step_seed, [stream, 0]), *arguments, **keywords)

    with ExitStack() as patches:
        for name, twin in _TWINS.items():
            patches.enter_context(wrapped(stateful_random_ops, name, partial(draw, twin)))
        yield
