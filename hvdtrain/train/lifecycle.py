"""One attempt at a job, from top to bottom: build, resume, loop, finish."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.references import blamed_on
from hvdtrain.config.settings import Config
from hvdtrain.data.feeding.feed import Feed
from hvdtrain.runs.checkpoints.python_copies import keep_python
from hvdtrain.runs.checkpoints.run_state import RunState
from hvdtrain.runs.report.waits import is_heard, told_if_long
from hvdtrain.runs.reporter import Reporter
from hvdtrain.train.attempt import Attempt
from hvdtrain.train.hooks.first_step import FirstStep
from hvdtrain.train.hooks.validation import prepare_validation
from hvdtrain.train.job import FrontEnd, Job, Occasion
from hvdtrain.train.learning_rate import LearningRates
from hvdtrain.train.loop import DivergedError, train_until_end
from hvdtrain.train.resuming import resume
from hvdtrain.train.run import Run
from hvdtrain.train.sending.same_traces import require_same_trace
from hvdtrain.train.step.cutting_remarks import remark_on_cutting
from hvdtrain.train.step.making import tune
from hvdtrain.train.step.step import Step


def start_feed(feed: Feed, state: RunState, cleanup: ExitStack) -> None:
    feed.take_over(state.progress, state.places)
    feed.start(state.progress.epoch, state.progress.epoch_step)
    cleanup.callback(feed.close)


def ready_to_run(job: Job, state: RunState, cluster: Cluster, reporter: Reporter) -> Run:
    """Gives all ranks the variables of rank 0, compiles the step, and returns the `Run`."""
    job.variables.broadcast(cluster)
    if isinstance(job.step, Step):
        require_same_trace(job.step.trace, cluster)
        with blamed_on("The optimizer cannot apply the model's gradients"):
            tune(job.step, job.xla, job.loss_scale, state, reporter)
    return Run(job.config, job.task, job.optimizer, cluster, job.step, reporter, state)


def learning_rates(job: Job, run: Run) -> LearningRates:
    config, step = job.config, job.step
    return LearningRates(
        config.schedule,
        step.steered,
        job.default_rates,
        run.state,
        config.batch_size,
        step.feed.steps_per_epoch,
        run.total_steps,
    )


def attempt_job(
    config: Config, front_end: FrontEnd, cluster: Cluster, started: float, shows_model: bool
) -> dict[str, Any] | None:
    """Runs one attempt, and returns its result.

    Returns None after a rollback, from which the run resumes like any other.
    """
    attempt = Attempt(config, cluster, started, shows_model)
    reporter, telling = attempt.reporter, partial(told_if_long, is_told=is_heard(config, cluster))
    with ExitStack() as cleanup, cluster.watched(config.watchdog, attempt.record_failure), attempt:
        # Build. Only rank 0 opens the run folder; the others learn what they need from it.
        with telling("Looking for a checkpoint"):
            saved = attempt.open_folder()
        with telling("Opening the data, and building and tracing the model"):
            job = front_end(
                Occasion(resume.with_earlier_pass_size(config, saved), cluster, reporter, saved, cleanup)
            )
        config = job.config

        # Resume, if there is a checkpoint.
        state, scores_changed, must_score = job.first_state, False, False
        if saved:
            with telling("Loading the checkpoint"):
                state, scores_changed, must_score = resume.restore(
                    saved, job.recorded, job.variables, config, cluster, reporter
                )
        start_feed(job.step.feed, state, cleanup)  # It reads while the step is compiled.
        with telling("Compiling the step"):
            run = ready_to_run(job, state, cluster, reporter)
        hooks = job.hooks(state)
        resume.restore_hooks(saved, hooks)
        prepare_validation(hooks, run, scores_changed)
        if must_score:
            run.validated_step, run.must_save = 0, True
        if earlier_result := attempt.result_if_already_finished(run):
            return earlier_result

        # Loop.
        rates = learning_rates(job, run)
        attempt.begin(run, job.facts)
        cluster.from_chief(lambda: keep_python(config.run_dir, job.recorded.definition, job.recorded.python))
        if isinstance(job.step, Step):
            remark_on_cutting(job.step, run.model, reporter)
        hooks += attempt.closing_hooks(job.variables, job.recorded, hooks, cleanup)
        try:
            train_until_end(
                run, [FirstStep(cleanup), *hooks], rates, config.max_skipped, attempt.steps_left_out()
            )
        except DivergedError as divergence:
            if config.rollback is None:
                raise
            attempt.roll_back(divergence, config.rollback)
            return None

        # Finish.
        with telling("Saving the last checkpoint"):
            return attempt.finish(run)
