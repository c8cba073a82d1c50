"""Tells the user what the way in which batches are cut costs, and what it changes."""

import math

import keras

from hvdtrain.config.units import counted, format_size
from hvdtrain.kernels.library import OP_TYPE
from hvdtrain.runs.reporter import Reporter
from hvdtrain.train.splitting.graph import Op
from hvdtrain.train.splitting.nodes import Exchange
from hvdtrain.train.step.batchnorm import batchnorm_layers
from hvdtrain.train.step.step import Step

_NAMED_OPS = 4


def _op_for_users(op: Op) -> str:
    """Returns how to show an op to the user: by its type, and by its name if that says where it stands."""
    if op.type == OP_TYPE:
        return op.attr("kernel")
    return f"{op.type} ({op.name})" if "/" in op.name else op.type


def _gathering(step: Step) -> str | None:
    plan = step.batches.program(step.batches.signature.usual_samples).plan
    gathers = [node for node in plan.exchanges if node.exchange == Exchange.GATHER and node.op]
    if not gathers:
        return None
    values = [node.value for node in gathers]
    size = sum(value.rough_size * (value.dtype.size or 1) for value in values)
    is_open = any(value.is_open for value in values)
    names = list(dict.fromkeys(_op_for_users(node.op) for node in gathers if node.op))
    more = f" and {len(names) - _NAMED_OPS:,} more" if len(names) > _NAMED_OPS else ""
    return (
        f"These ops need the whole batch, so each step gathers {'at least ' * is_open}{format_size(size)} "
        f"for them: {', '.join(names[:_NAMED_OPS])}{more}."
    )


def remark_on_cutting(step: Step, model: keras.Model, reporter: Reporter) -> None:
    """Reports the ops that gather, what BatchNorm sees, and any ranks that are idle."""
    batches, share = step.batches, step.feed.share
    samples = batches.signature.usual_samples
    if not batches.signature.is_separable and batches.ranks > 1:
        reporter.note("The arrays of a batch differ in their rows, so each rank computes all of it.")
    if not batches.is_cut(samples):
        return
    if text := _gathering(step):
        reporter.note(text)
    if share.has_fixed_groups:
        layers = batchnorm_layers(model)
        more = f" and {counted(len(layers) - 1, 'other BatchNorm layer')}" if len(layers) > 1 else ""
        reporter.note(
            f"micro_batch_size: {layers[0].name}{more} will see {counted(share.largest_piece, 'sample')} at "
            "a time. All other ops see the whole batch."
        )
    groups = math.ceil(samples / share.largest_piece)
    if (share.has_fixed_groups or share.exact) and groups < share.ranks:
        reporter.note(
            f"A batch is cut into {counted(groups, 'piece')}, so some of the {share.ranks} ranks "
            "have nothing to do. Lower micro_batch_size.",
            warning=True,
        )
