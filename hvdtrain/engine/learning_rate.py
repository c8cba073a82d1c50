"""The learning rate of the next update."""

from dataclasses import dataclass

from hvdtrain.config.schedule import Schedule, ScheduleConfig
from hvdtrain.runs.progress import Progress


@dataclass(frozen=True)
class LearningRate:
    schedule: ScheduleConfig
    default: float  # The optimizer's own.
    batch_size: int
    steps_per_epoch: int
    total_steps: int

    def after(self, progress: Progress) -> float:
        length: float = self.total_steps
        if self.schedule.unit == "steps":
            done, stride = float(progress.step), 1.0
        elif self.schedule.unit == "epochs":
            done = progress.epoch + progress.epoch_step / self.steps_per_epoch
            stride = 1 / self.steps_per_epoch
            length = self.total_steps / self.steps_per_epoch
        else:
            done = progress.tokens
            stride = progress.tokens / progress.step if progress.step else self.batch_size
            length = 0  # Not known beforehand, so such a schedule names its end.
        return Schedule(self.schedule, self.default, self.batch_size, length).rate(done, stride)
