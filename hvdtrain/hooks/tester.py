"""The periodic tester: scores and whatever the task emits, in a folder per step."""

from pathlib import Path

from hvdtrain.data.outputs import write_outputs
from hvdtrain.engine.evaluation import Evaluator
from hvdtrain.engine.hook import Hook
from hvdtrain.engine.loop import Run
from hvdtrain.engine.prediction import Predictor
from hvdtrain.system.files import write_json


class Tester(Hook):
    def __init__(self, evaluator: Evaluator | None, predictor: Predictor | None) -> None:
        self._evaluator, self._predictor = evaluator, predictor

    def after_step(self, run: Run) -> None:
        every = run.config.tester and run.config.tester.every
        if every and run.progress.step % every == 0:
            self._test(run)

    def at_end(self, run: Run) -> None:
        if self.state.get("step") != run.progress.step:
            self._test(run)

    def _test(self, run: Run) -> None:
        run.step.clock.charge("other")
        folder = Path(run.config.run_dir, "tests", f"step-{run.progress.step:08}")
        is_chief = run.cluster.rank == 0
        if is_chief:
            folder.mkdir(parents=True, exist_ok=True)
        scores = self._evaluator() if self._evaluator else {}
        if predictor := self._predictor:
            write_outputs(
                folder / "predictions.h5" if is_chief else None,
                predictor,
                predictor.fields,
                predictor.samples,
            )
        emitted = (
            {name: float(value) for name, value in (run.task.emit(folder) or {}).items()} if is_chief else {}
        )
        scores = run.cluster.broadcast({f"test_{name}": value for name, value in (scores | emitted).items()})
        if is_chief:
            write_json(folder / "scores.json", {"step": run.progress.step, **scores})
        self.state["step"] = run.progress.step
        run.metrics |= scores
        run.log(scores | {"test_folder": str(folder.relative_to(run.config.run_dir))})
        run.step.clock.charge("evaluation")
