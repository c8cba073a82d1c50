"""What the lead asks of its helpers during one fit."""

from collections.abc import Callable
from dataclasses import asdict

import tensorflow as tf

from hvdtrain.cluster.devices import own_gpu
from hvdtrain.cluster.lead import Lead
from hvdtrain.fitting.input_feed import EpochFeed
from hvdtrain.fitting.inputs.base import Input
from hvdtrain.fitting.inputs.decoding.cut_input import CutInput
from hvdtrain.fitting.inputs.indexed_reader import IndexedReader
from hvdtrain.fitting.inputs.pipelines import PipelineInput
from hvdtrain.fitting.leading.decoding_inbox import DecodingInbox
from hvdtrain.fitting.leading.file_inbox import FileInbox, recipe_for
from hvdtrain.fitting.leading.inbox import Inbox
from hvdtrain.fitting.leading.item_inbox import ItemInbox
from hvdtrain.fitting.leading.sent_step import SentPass, SentStep
from hvdtrain.train.sending.replicas import Replicas
from hvdtrain.train.sending.sent_traces import obstacle_to_sending
from hvdtrain.train.step.batchnorm import Statistics
from hvdtrain.train.step.kernel_choice import KernelChoice, present_choice
from hvdtrain.train.step.tracing import Tracer
from hvdtrain.train.step.whole_batches import WholeBatches
from hvdtrain.train.updaters.update_settings import UpdateSettings


def _inbox_for(data: Input) -> type[Inbox]:
    if isinstance(data, CutInput):
        return DecodingInbox
    if isinstance(data, PipelineInput) and isinstance(data.reader, IndexedReader):
        return ItemInbox
    return FileInbox if recipe_for(data) else Inbox


class Helpers:
    """Makes the steps that the lead takes together with its helpers.

    The feeds that it is given must be divided for all ranks. `note` tells the user something.
    """

    def __init__(self, lead: Lead, note: Callable[[str], None]) -> None:
        self._lead = lead
        self._note = note
        lead.made_on_all_ranks(KernelChoice, *present_choice())
        self._replicas = lead.made_on_all_ranks(Replicas, lead, lead=lead)

    def can_share(self, tracer: Tracer, feed: EpochFeed, statistics: Statistics = Statistics.BATCH) -> bool:
        """Returns whether the helpers can share the step, and tells the user why if they cannot.

        It traces before any order is given, so that the script can catch what its model raises.
        """
        obstacle = obstacle_to_sending(WholeBatches(tracer, feed, self._lead.job, statistics).usual_trace())
        if (gpu := own_gpu()) and not tf.identity(0.0).device.endswith(gpu):
            obstacle = "the script has put it on the CPU with tf.device"
        if obstacle:
            work = "training" if tracer.computation.is_training else "scoring"
            self._note(f"Rank 0 alone computes the {work} step, since {obstacle}.")
        return not obstacle

    def _inbox(self, feed: EpochFeed) -> Inbox:
        return self._lead.made_on_all_ranks(_inbox_for(feed.data), self._lead, lead=self._lead, feed=feed)

    def step(
        self, tracer: Tracer, feed: EpochFeed, settings: UpdateSettings, statistics: Statistics
    ) -> SentStep:
        replicas = self._replicas
        return replicas.made_on_all_ranks(
            SentStep, replicas, self._inbox(feed), asdict(settings), statistics.name, tracer=tracer
        )

    def scoring(self, tracer: Tracer, feed: EpochFeed) -> SentPass:
        replicas = self._replicas
        return replicas.made_on_all_ranks(SentPass, replicas, self._inbox(feed), tracer=tracer)
