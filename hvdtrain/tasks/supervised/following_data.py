"""Tells a plain model's task the targets' units, the weights' axes and the steps of a roll-out."""

from hvdtrain.data.feeding.loader import Loader
from hvdtrain.data.feeding.roll_outs import RollOutLoader
from hvdtrain.data.splits import Splits
from hvdtrain.data.targets import weight_index
from hvdtrain.data.views.patches import Patches
from hvdtrain.errors import InputError
from hvdtrain.formats.selection import role_of
from hvdtrain.tasks.keeping.traced import TracedTask
from hvdtrain.tasks.keras_loop import follows_keras_loop
from hvdtrain.tasks.supervised.rolling_out import RollOut
from hvdtrain.tasks.supervised.supervised import Supervised, has_plain_loss
from hvdtrain.tasks.supervised.target_units import target_scales
from hvdtrain.train.task import Task


def follow_data(task: Task, splits: Splits, loader: Loader) -> None:
    is_plain = has_plain_loss(task) and not follows_keras_loop(task)
    if isinstance(loader, RollOutLoader) and not is_plain and not isinstance(task, TracedTask):
        raise InputError(
            "data.time.steps needs a model without a loss or a train_step of its own. For your own roll-out, "
            "raise data.time.horizon, and feed the answers back in your code."
        )
    if not isinstance(task, Supervised):
        return
    task.target_scales = target_scales(splits.preparation) or None
    if "weight" in loader.fields:
        first_target = next((key for key in loader.fields if role_of(key) == "y"), "y")
        task.weight_index = weight_index(splits.targets, first_target)
    has_weight_field = len(task.weight_index) > 1
    if has_weight_field and isinstance(loader.dataset, Patches) and "weight" not in loader.dataset.cut_keys:
        raise InputError(
            "data.weight: a field of weights is cut into patches too, so it needs all their axes."
        )
    if isinstance(loader, RollOutLoader):
        task.roll_out = RollOut(splits.feedback(loader.dataset), loader)
