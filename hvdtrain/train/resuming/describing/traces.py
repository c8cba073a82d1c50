"""Knows a training step by its trace."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import hvdtrain
from hvdtrain.cluster.devices import own_gpu
from hvdtrain.kernels.library import library
from hvdtrain.runs.checkpoints.manifest import TraceDigests
from hvdtrain.train.resuming.describing.digests import digest_of
from hvdtrain.train.resuming.describing.functions import FunctionGraph
from hvdtrain.train.step.batchnorm import has_batchnorm
from hvdtrain.train.step.step import Step, Stepper

_PACKAGES_IN_TRACES = ("kernels", "tasks", "train/step", "upstream")


@functools.cache
def _libraries() -> str:
    """Returns a digest of the code, libraries and kind of device that shape a trace.

    It reads our source files, since our version number does not change with every change to them.
    """
    digest, root = hashlib.sha256(), Path(hvdtrain.__file__).parent
    for file in sorted(file for package in _PACKAGES_IN_TRACES for file in (root / package).rglob("*.py")):
        digest.update(file.read_bytes())
    return digest_of(
        [digest.hexdigest(), tf.__version__, keras.__version__, bool(library()), bool(own_gpu())]
    )


def trace_digests(
    step: Stepper, model: keras.Model, conditions: Any, scoring: str | None
) -> TraceDigests | None:
    """Returns None for a step that has no trace, or that does more than its trace shows."""
    if not isinstance(step, Step) or step.trace.source is None:
        return None
    if (digest := FunctionGraph(step.trace.source.concrete).whole_digest()) is None:
        return None
    batches = step.batches
    samples = batches.signature.usual_samples
    manner = has_batchnorm(model) and [batches.is_cut(samples), batches.statistics.name]
    shapes = batches.signature.key(samples)
    return TraceDigests(
        conditions=digest_of([_libraries(), manner, shapes, batches.tracer.recomputes, conditions]),
        training=digest_of([digest, list(step.trace.results.logs), list(step.trace.results.names)]),
        scoring=scoring,
    )
