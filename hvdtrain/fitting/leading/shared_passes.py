"""A script's `predict` and `evaluate` on all ranks.

Keras's own loop still runs on the lead, with its callbacks and its progress bar. It only counts the batches,
which the ranks read and compute together.
"""

import inspect
import itertools
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.lead import Lead
from hvdtrain.cluster.startup import current
from hvdtrain.cluster.stop_request import ENDING_SIGNALS, catch_signals, stop_reason
from hvdtrain.config.settings import Config
from hvdtrain.data.feeding.feed import StepData
from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.errors import Stopped
from hvdtrain.fitting.division import division_for
from hvdtrain.fitting.fit_inputs import reading_for
from hvdtrain.fitting.input_feed import EpochFeed
from hvdtrain.fitting.inputs.base import Span
from hvdtrain.fitting.inputs.input_choice import open_input
from hvdtrain.fitting.leading.helpers import Helpers
from hvdtrain.fitting.leading.worth_sharing import is_worth_sharing
from hvdtrain.fitting.replacement import is_fitting
from hvdtrain.train.step.draws import DrawCounters
from hvdtrain.train.step.tracing import Computation, Tracer
from hvdtrain.upstream.keras_internals import class_with_fit
from hvdtrain.upstream.patching import replaced, wrapped
from hvdtrain.upstream.tensorflow_internals import global_seed

_STEP_OF = {"predict": "predict", "evaluate": "test"}
_DATA = ("x", "y", "sample_weight")
_calls = itertools.count()  # Each call gets other draws in its pipeline, as for augmentation at test time.
# In Keras, `tf.random` goes on from call to call.
_draws: dict[str, weakref.WeakKeyDictionary[keras.Model, DrawCounters]] = {
    kind: weakref.WeakKeyDictionary() for kind in _STEP_OF.values()
}


class _Pass:
    """One pass of the model's `predict_step` or `test_step` over the data of a call."""

    def __init__(
        self, model: keras.Model, kind: str, given: dict[str, Any], config: Config, lead: Lead
    ) -> None:
        reading = replace(
            reading_for(model, "x", lead, config.data, derive(global_seed(), Purpose.FIT, 0, next(_calls))),
            batch_size=given["batch_size"],
            steps=given["steps"],
            cuts_pipelines=True,
        )
        x, y, weight = map(given.get, _DATA)
        self.data = data = open_input(x, y, weight, reading)
        self.feed = EpochFeed(data, division_for(data, config, None, lead.job), given["steps"], 0)
        self._step = getattr(model, f"{kind}_step")
        self._like: Any = None
        draws = _draws[kind].setdefault(model, DrawCounters.new(config.seed))
        signature, by_xla = data.signature(lead), bool(model.jit_compile)
        self.tracer = Tracer(
            Computation(model, self._traced, signature, draws, is_training=False, draws_by_xla=by_xla)
        )

    def _traced(self, batch: Any, *unused: Any) -> list[tf.Tensor]:
        self._like = self._step(batch)
        return tf.nest.flatten(self._like, expand_composites=True)

    def results(self, helpers: Helpers, steps: int | None) -> Generator[Any, None, None]:
        take, span = helpers.scoring(self.tracer, self.feed), Span(0, 0, 0, steps)
        try:
            with closing(self.feed.shares(span)) as shares:
                for share in shares:
                    found = take(StepData(share.samples, iter(share.micro_batches)))
                    if not is_fitting() and stop_reason() in ENDING_SIGNALS:
                        raise Stopped
                    yield tf.nest.pack_sequence_as(self._like, found, expand_composites=True)
        finally:
            self.data.end_epoch(span)
            self.data.end_fit(Span(1, 1, 0, steps))


def _counting(length: int | None) -> tf.data.Dataset:
    return tf.data.Dataset.range(length) if length else tf.data.Dataset.counter().filter(lambda number: True)


def _on_all_ranks(
    config: Config, lead: Lead, kind: str, original: Callable[..., Any], call: inspect.BoundArguments
) -> Any:
    given, model = call.arguments, call.arguments["self"]
    with ExitStack() as cleanup:
        cleanup.enter_context(lead.making() if is_fitting() else lead.watched(config.watchdog))
        cleanup.callback(catch_signals(()))  # The script's own handler would break into an order.
        helpers = Helpers(lead, lambda text: None)
        try:
            own = _Pass(model, kind, given, config, lead)
            cleanup.callback(own.feed.close)
            can_share = helpers.can_share(own.tracer, own.feed)
        except Exception:  # Keras takes more kinds of data and outputs, and has its own words for a fault.
            can_share = False
        if can_share:
            results = cleanup.enter_context(closing(own.results(helpers, given["steps"])))
            cleanup.enter_context(replaced(model, f"{kind}_function", lambda counted: next(results)))
            given.update({name: None for name in (*_DATA, "batch_size") if name in given})
            given["x"] = _counting(own.data.length)
            return original(*call.args, **call.kwargs)
    return original(*call.args, **call.kwargs)


def _instead_of_keras(
    config: Config, kind: str, original: Callable[..., Any], model: keras.Model, /, *given: Any, **named: Any
) -> Any:
    lead = current()
    is_plain = model.built and not model.run_eagerly and model.steps_per_execution == 1
    if not (isinstance(lead, Lead) and is_plain):
        return original(model, *given, **named)
    call = inspect.signature(original).bind(model, *given, **named)
    call.apply_defaults()
    own = call.arguments
    with lead.if_free() as is_free:
        if (
            is_free
            and not own.get("kwargs")
            and is_worth_sharing(model, own["x"], own["batch_size"], own["steps"])
        ):
            return _on_all_ranks(config, lead, kind, original, call)
    return original(model, *given, **named)


@contextmanager
def passes_shared(config: Config) -> Iterator[None]:
    with ExitStack() as patches:
        for method, kind in _STEP_OF.items():
            patches.enter_context(wrapped(class_with_fit(), method, partial(_instead_of_keras, config, kind)))
        yield
