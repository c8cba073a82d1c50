"""One pass of a trained run over a data set, on all ranks: for its scores, or for its outputs."""

import math
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.references import blamed_on
from hvdtrain.config.settings import Config
from hvdtrain.data.feeding.dataset_feeds import PassFeed
from hvdtrain.data.views.side_columns import SideColumn
from hvdtrain.data.writing.predictions import Predictions
from hvdtrain.data.writing.writers import OutputFormat, format_of, require_writable
from hvdtrain.errors import InputError
from hvdtrain.formats.schema import Schema
from hvdtrain.formats.selection import leaves
from hvdtrain.runs.migrations.stored_reading import stored_schema
from hvdtrain.runs.out_of_fold import HELD_OUT_ARRAYS, HELD_OUT_TABLE
from hvdtrain.runs.ownership.outputs import Output, OutputKind
from hvdtrain.tasks.parts import predictor
from hvdtrain.tasks.recording import OWN_PREDICT
from hvdtrain.tasks.supervised.following_data import follow_data
from hvdtrain.tasks.task_scoring import evaluator_of
from hvdtrain.tasks.trained.closer_scores import Table, closer_scores, has_table, write_table
from hvdtrain.tasks.trained.finding import find_run
from hvdtrain.tasks.trained.opened import OpenedRun, opened_run
from hvdtrain.tasks.trained.restored import Restored
from hvdtrain.train.scoring.answering import Answering
from hvdtrain.train.scoring.evaluation import flat_scores
from hvdtrain.train.step.making import share_for

_MOST_COLUMNS = 2048


def evaluate(run: Restored, split: str, cluster: Cluster) -> dict[str, float]:
    config = run.config(reads_data=True)
    share = share_for(config, config.batch_size, None, cluster.size, cluster.rank)
    with opened_run(run, config, split, cluster, scores=True) as opened, ExitStack() as cleanup:
        feed = opened.feed(rolls_out=True)
        follow_data(opened.task, opened.splits, feed.loader)
        with blamed_on("The data does not pass through the model and loss"):
            evaluator = evaluator_of(opened.task, feed, share, cluster, cleanup)
        scores = {f"{split}_{name}": value for name, value in flat_scores(evaluator()).items()}
    return {"step": run.manifest.step, **scores}


def _claim_on_chief(
    run: Restored, path: Path, kind: OutputKind, cluster: Cluster, reads: Iterable[str] = ()
) -> Output | None:
    """Returns the claimed output on rank 0, and None elsewhere. If it is refused, all ranks raise."""
    claimed: list[Output] = []
    cluster.from_chief(lambda: claimed.append(run.claim(path, kind, reads)))
    return claimed[0] if claimed else None


def table_of_scores(
    run: Restored, split: str, steps: int | None, path: Path | None, cluster: Cluster
) -> Table:
    """Returns the table of scores for a split, and writes it to `path` if that is given.

    A run for which no table can be made gets an empty one, unless `steps` or `path` ask for it.
    """
    is_asked_for = bool(steps or path)
    config = run.config(reads_data=True)
    schema = stored_schema(run.manifest.definition.data_schema) or Schema()
    # A task's own predict may give anything, such as text that takes long to generate.
    if not is_asked_for and (
        OWN_PREDICT in run.manifest.definition.beside_model or not has_table(config.data, schema)
    ):
        return []
    if path and path.suffix.lower() != ".csv":
        raise InputError(f"{path}: the table of scores is written as CSV. End the name in .csv.")
    output = _claim_on_chief(run, path, "file", cluster) if path else None
    steps = steps or (config.data.time.steps if config.data.time else None)
    with opened_run(run, config, split, cluster, needs_targets=True, needs_description=True) as opened:
        try:
            with blamed_on("The data does not pass through the model"):
                make_table = closer_scores(opened, steps, cluster)
        except InputError:
            if is_asked_for:
                raise
            return []
        table = make_table()
    if is_asked_for and not table:
        raise InputError("The model has no output that can be compared with a target, so there is no table.")

    def write() -> None:
        assert output is not None
        with output.writing() as draft:
            write_table(draft, table)

    if path:
        cluster.from_chief(write)
    return table


def _require_trained_window(run: Restored, config: Config) -> None:
    """Refuses another horizon or lead than the model was trained with.

    The model answers for the rows that it was trained for, whatever they are said to be.
    """
    trained = run.manifest.definition.config["data"].get("time")
    for key in ("horizon", "lead") if trained and config.data.time else ():
        if getattr(config.data.time, key) != trained[key] and not run.is_overridden("model", "model_args"):
            raise InputError(
                f"data.time.{key}: the model was trained with {trained[key]}, and answers for no other. To "
                "forecast further, feed its answers back in with --steps N."
            )


def _config_for_predicting(run: Restored) -> Config:
    config = run.config(reads_data=True)
    _require_trained_window(run, config)
    columns = run.manifest.definition.data_schema.get("columns", {})
    if config.data.id in leaves(columns):  # It was among the inputs in training, and so stays one.
        return config.model_copy(update={"data": config.data.model_copy(update={"id": None})})
    return config


def _row_coordinate(opened: OpenedRun, feed: PassFeed) -> SideColumn | None:
    axis = feed.loader.dataset.origin.sample_axis
    if opened.config.data.time is None and axis not in ("", "file"):
        with suppress(InputError):
            return opened.splits.column(opened.split, axis, "predict")
    return None


def _predictions(
    opened: OpenedRun,
    feed: PassFeed,
    chosen: OutputFormat,
    steps: int | None,
    probabilities: bool,
    cluster: Cluster,
) -> Predictions:
    feedback, answering = opened.feedback(feed, steps), None
    blanks = (
        (chosen.is_like_the_data or bool(steps))
        and feedback is not None
        and opened.config.data.handles_missing
    )
    if steps or chosen.is_like_the_data:
        opened.require_stored_units("--steps" if steps else "this output")
    if steps or blanks:
        answering = Answering(feed, opened.splits.targets, feedback, steps, blanks)
    with blamed_on("The data does not pass through the model"):
        outputs = predictor(opened.task, feed, opened.splits, cluster, answering)
    predictions = outputs.predictions()
    time = opened.config.data.time
    rows = [time.horizon] if time and time.horizon > 1 else []
    class_scores = {
        name: opened.class_scores(key, outputs.model_fields[name], (*rows, *predictions.targets[name].shape))
        for name, key in outputs.keys.items()
    }
    if probabilities and not (chosen.is_like_the_data and any(class_scores.values())):
        raise InputError(
            "--probabilities is for a model that scores classes, with a folder, .nc or .zarr as the output. "
            "Other outputs always hold the model's own numbers."
        )
    id_name = opened.run.config().data.id
    return replace(
        predictions,
        logits=opened.takes_logits(),
        class_scores={name: own for name, own in class_scores.items() if own},
        probabilities=probabilities,
        trained=opened.schema.description,
        time_step=opened.schema.time_step,
        ids=opened.splits.column(opened.split, id_name, "data.id") if id_name else None,
        row_coordinate=_row_coordinate(opened, feed) if chosen.is_like_the_data else None,
    )


def _write(predictions: Predictions, output: Output | None, chosen: OutputFormat, cluster: Cluster) -> int:
    """Writes the predictions on rank 0, which alone has claimed the output, and returns their number."""
    if output:
        with output.writing() as draft:
            chosen.write(draft, predictions)
    else:
        predictions.pass_by()
    # The broadcast makes sure that the file is in place when any rank returns.
    return cluster.broadcast(predictions.count)


def predict(
    run: Restored, split: str, path: Path, steps: int | None, probabilities: bool, cluster: Cluster
) -> int:
    chosen, config = format_of(path), _config_for_predicting(run)
    needs_description = bool(steps) or chosen.is_like_the_data
    with opened_run(run, config, split, cluster, needs_description=needs_description) as opened:
        feed = opened.feed(rolls_out=False)
        output = _claim_on_chief(run, path, chosen.kind, cluster, feed.loader.dataset.files)
        predictions = _predictions(opened, feed, chosen, steps, probabilities, cluster)
        require_writable(path, predictions)
        return _write(predictions, output, chosen, cluster)


def _fits_a_table(predictions: Predictions) -> bool:
    fields = predictions.fields.values()
    if any(own.is_ragged for own in fields):
        return False
    return sum(math.prod(size or 1 for size in own.shape) for own in fields) <= _MOST_COLUMNS


def predict_held_out(run_dir: Path, cluster: Cluster) -> Path:
    """Writes the outputs of a fold that this job has just trained, for the samples that it held out."""
    run = find_run(run_dir, "last", cluster, {"data.stage": None}, {}, True)
    with opened_run(run, _config_for_predicting(run), "valid", cluster) as opened:
        feed = opened.feed(rolls_out=False)
        predictions = _predictions(opened, feed, format_of(Path(HELD_OUT_TABLE)), None, False, cluster)
        path = run_dir / (HELD_OUT_TABLE if _fits_a_table(predictions) else HELD_OUT_ARRAYS)
        output = _claim_on_chief(run, path, "file", cluster, feed.loader.dataset.files)
        _write(predictions, output, format_of(path), cluster)
    return path
