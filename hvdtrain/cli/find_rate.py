"""`hvdtrain find-rate`."""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from hvdtrain.cli.argument_kinds import is_script, picture_kind
from hvdtrain.cli.launch import describe_run
from hvdtrain.cli.run_script import script_settings
from hvdtrain.cluster.startup import connect
from hvdtrain.config.fit_settings import checked_settings
from hvdtrain.config.settings import Config
from hvdtrain.errors import EXIT_FINISHED, InputError, RunError
from hvdtrain.runs.ownership.outputs import Output, claim_output
from hvdtrain.runs.rate_curve import RateCurve

if TYPE_CHECKING:
    from hvdtrain.train.job import FrontEnd


def _rates(options: Namespace) -> list[float]:
    if not 0 < options.lowest < options.highest < np.inf:
        raise InputError("--lowest must be above 0, and --highest above that.")
    return np.geomspace(options.lowest, options.highest, options.steps).tolist()


def _test_script(options: Namespace, test: Callable[[Config, "FrontEnd"], None]) -> None:
    """Runs the script up to its first fit and tests that fit, in a run folder that is thrown away."""
    from hvdtrain.fitting.script import run_script  # It imports TensorFlow, which had to be set up first.

    def test_and_leave(config: Config, front_end: "FrontEnd", *_: Any) -> dict[str, Any]:
        test(config, front_end)
        raise SystemExit(EXIT_FINISHED)

    cluster = connect(None)
    with tempfile.TemporaryDirectory() as scratch:
        settings = script_settings(options.config, options.overrides) | {
            "run_dir": cluster.broadcast(scratch)
        }
        config = checked_settings(settings)
        run_script(options.config, options.rest, settings, config, cluster, options.started, test_and_leave)


def _tell(curve: RateCurve, output: Output, kind: str, options: Namespace) -> None:
    with output.writing() as draft:
        curve.draw(draft, kind)
    if fault := curve.fault():
        raise RunError(f"No rate can be suggested. {fault} The curve is in {options.output}.")
    rate = curve.suggestion()
    how = (
        "Give it to the optimizer." if is_script(options.config) else f"Use it with: schedule.value={rate:g}"
    )
    print(f"Suggested learning rate: {rate:g}. {how}\nThe curve is in {options.output}.", flush=True)


def find_rate(options: Namespace) -> int:
    kind = picture_kind(options.output, "--output")
    rates, (config, _, _) = _rates(options), describe_run(options)
    cluster = connect(config.backend, config.thread_count)
    from hvdtrain.tasks.build import job_and_parts
    from hvdtrain.train.range_test import range_test

    claimed: list[Output] = []
    cluster.from_chief(lambda: claimed.append(claim_output(options.output, settings=[config.plain()])))
    curves: list[RateCurve] = []

    def test(config: Config, front_end: "FrontEnd") -> None:
        if claimed:
            print(f"Up to {len(rates)} steps, at rates from {rates[0]:g} to {rates[-1]:g}.", flush=True)
        curves.append(range_test(config, front_end, connect(None), rates))

    if is_script(options.config):
        _test_script(options, test)
    else:
        test(config, lambda occasion: job_and_parts(occasion)[0])
    if claimed and not curves:
        raise InputError(f"{options.config} never called model.fit, so there is nothing to test.")
    if claimed:
        _tell(curves[0], claimed[0], kind, options)
    return EXIT_FINISHED
