"""Letting rank 0 of a pool lead, as it does when it alone runs a script."""

from hvdtrain.cluster.lead import Lead, help_lead
from hvdtrain.cluster.startup import act_as, current


def led(work, *arguments, **keywords):
    """Rank 0 does the work and returns its result. The others help, and return None."""
    job = current()
    if job.size == 1:
        return work(*arguments, **keywords)
    if job.rank != 0:
        help_lead(job)
        return None
    act_as(lead := Lead(job))
    try:
        return work(*arguments, **keywords)
    finally:
        act_as(job)
        lead.dismiss(0)
