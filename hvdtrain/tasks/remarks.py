"""What a run says about its data when it starts, and what it then refuses."""

from hvdtrain.config.references import blamed_on
from hvdtrain.data.feeding.dataset_feeds import TrainFeed
from hvdtrain.data.preparing.telling import lines_about
from hvdtrain.data.splits import Splits
from hvdtrain.formats.selection import PRESENT, role_of
from hvdtrain.runs.reporter import Reporter
from hvdtrain.tasks.supervised.padding_trial import sees_padding
from hvdtrain.tasks.supervised.supervised import Supervised, has_plain_loss
from hvdtrain.tasks.supervised.target_units import target_scales
from hvdtrain.train.task import Task

_NOTABLE_READ_FACTOR = 2.0
_NOTABLE_BYTES = 256 << 20
_MOST_CLASSES_SHOWN = 12
_FEWEST_WELL_MIXED_BLOCKS = 8


def _remark_on_preparation(feed: TrainFeed, splits: Splits, task: Task, reporter: Reporter) -> None:
    if (preparation := splits.preparation) is None:
        return
    lines = list(lines_about(preparation))
    has_numeric_targets = not preparation.has_classes and any(role_of(key) == "y" for key in preparation.raw)
    if feed.loader.config.normalize is True and has_numeric_targets and not target_scales(preparation):
        lines.append("y: used as it is; targets are normalised only for a regression with unbounded outputs")
    for line in lines:
        reporter.note(line)
    for key in preparation.fills:
        if preparation.raw[key].is_ragged and preparation.fills_like_padding(key):
            reporter.note(
                f"A step of {key} that lacks all its values becomes {preparation.pad:g}, like padding, so a "
                "Masking layer drops it. Choose another data.pad, and give that to the layer.",
                warning=True,
            )
    has_masks = any(key.startswith(f"{PRESENT}y") for key in feed.fields)
    if has_masks and not isinstance(task, Supervised):
        reporter.note('Some targets are padding or missing. The loss must count only batch["present"]["y"].')


def _require_ignored_padding(feed: TrainFeed, task: Task) -> None:
    loader = feed.loader
    is_padded = loader.padder is not None and feed.share.batch_size > 1
    if not is_padded or loader.config.model_sees_padding or not isinstance(task, Supervised):
        return
    if not has_plain_loss(task):  # A subclass may apply the batch's masks itself.
        return
    with blamed_on("A padded batch does not pass through the model"):
        is_seen = sees_padding(task, loader)
    if is_seen:
        loader.dataset.origin.schema.rules.refuse(
            "data.pad: the model does not ignore padding, so a sample's output depends on the others in its "
            "batch. Mask it with Embedding(mask_zero=True) or Masking, and layers that use the mask. Or give "
            "all samples one size, with data.patch or data.transform. If the effect is meant to be there, as "
            "at the edges of a U-Net's images, set data.model_sees_padding: true."
        )


def _remark_on_reading(feed: TrainFeed, reporter: Reporter) -> None:
    dataset, config = feed.loader.dataset, feed.loader.config
    if feed.read_factor > _NOTABLE_READ_FACTOR and len(dataset) * dataset.sample_bytes > _NOTABLE_BYTES:
        reporter.note(
            f"The files' chunks are large for a rank's share of data.window, so each is read about "
            f"{feed.read_factor:.0f} times per epoch. Raise data.window, or set data.cache.",
            warning=True,
        )
    has_rounds = feed.order.round_steps < feed.steps_per_epoch
    wanted = min(_FEWEST_WELL_MIXED_BLOCKS, feed.share.batch_size)
    if dataset.is_view and config.shuffle and has_rounds and feed.blocks_per_round < wanted - 0.5:
        reporter.note(
            "Neighbouring samples are read together, and data.window holds few such runs, so the samples of "
            "a batch will be much alike. Raise data.window, and data.memory with it.",
            warning=True,
        )


def remark_on_data(feed: TrainFeed, splits: Splits, task: Task, reporter: Reporter) -> None:
    _require_ignored_padding(feed, task)
    if classes := splits.schema.get("classes", []):
        shown = classes if len(classes) <= _MOST_CLASSES_SHOWN else [*classes[:_MOST_CLASSES_SHOWN], "..."]
        reporter.note(f"{len(classes):,} classes, numbered from 0: {', '.join(shown)}")
    for note in splits.notes:
        reporter.note(note)
    _remark_on_preparation(feed, splits, task, reporter)
    _remark_on_reading(feed, reporter)
