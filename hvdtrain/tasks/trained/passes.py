"""One pass of a trained run over a data set, on all ranks: for its scores, or for its outputs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.references import blamed_on
from hvdtrain.config.settings import Config
from hvdtrain.data.feeding.dataset_feeds import PassFeed
from hvdtrain.data.prediction_files import require_writable
from hvdtrain.errors import InputError
from hvdtrain.runs.migrations.stored_reading import stored_schema
from hvdtrain.runs.ownership.outputs import Output
from hvdtrain.tasks import build
from hvdtrain.tasks.parts import predictor
from hvdtrain.tasks.supervised.target_units import score_in_own_units
from hvdtrain.tasks.task_scoring import evaluator_of
from hvdtrain.tasks.trained.restored import Restored
from hvdtrain.train.scoring.evaluation import flat_scores
from hvdtrain.train.step.making import share_for
from hvdtrain.train.step.precision import precision
from hvdtrain.train.task import Task


@contextmanager
def _task_and_feed(
    run: Restored, config: Config, split: str, cluster: Cluster, targets: bool
) -> Iterator[tuple[Task, PassFeed]]:
    with cluster.watched(config.watchdog), precision(config.precision):
        task = run.task(config, cluster, scores=targets)
        splits = build.splits(
            config, task, cluster, stored_schema(run.manifest.definition.data_schema), targets
        )
        feed = splits.pass_feed(split)
        score_in_own_units(task, splits.preparation)
        if feed is None:
            raise InputError(
                f"The run has no data.{split}. Give the data with --data, or choose another --split."
            )
        yield task, feed


def evaluate(run: Restored, split: str, cluster: Cluster) -> dict[str, float]:
    config = run.config(reads_data=True)
    share = share_for(config, config.batch_size, None, cluster.size, cluster.rank)
    with _task_and_feed(run, config, split, cluster, targets=True) as (task, feed), ExitStack() as cleanup:
        with blamed_on("The data does not pass through the model and loss"):
            evaluator = evaluator_of(task, feed, share, cluster, cleanup)
        scores = {f"{split}_{name}": value for name, value in flat_scores(evaluator()).items()}
    return {"step": run.manifest.step, **scores}


def _loss_took_logits(run: Restored) -> bool:
    """From the record, since predicting does not rebuild a loss that was passed from Python."""
    identity = run.manifest.definition.identity
    settings = identity.step.firm | (identity.earlier or {}).get("numbers", {}) | identity.settings
    keys = [key for key in settings if key.startswith("loss") and key.endswith(".from_logits")]
    return any(str(settings[key]) == "True" for key in keys)


def predict(run: Restored, split: str, path: Path, cluster: Cluster) -> int:
    config = run.config(reads_data=True)
    with _task_and_feed(run, config, split, cluster, targets=False) as (task, feed), ExitStack() as writing:
        claimed: list[Output] = []
        cluster.from_chief(lambda: claimed.append(run.claim(path, "file", feed.loader.dataset.files)))
        with blamed_on("The data does not pass through the model"):
            outputs = predictor(task, feed, cluster, _loss_took_logits(run))
        require_writable(path, outputs.fields)
        draft = writing.enter_context(claimed[0].writing()) if claimed else None
        outputs.write(draft)
        writing.close()  # So that the file is in place when any rank returns.
        return cluster.broadcast(outputs.samples)
