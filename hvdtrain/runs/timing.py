"""The parts into which a rank's time is split, and what the split says about the bottleneck."""

import statistics

PARTS = ("data", "compute", "communication", "checkpoint", "evaluation", "other")
_LIMITS = {"data": 0.1, "checkpoint": 0.1, "communication": 0.25, "evaluation": 0.3, "other": 0.25}
_STRAGGLING = 0.2
_ADVICE = {
    "data": "waiting for data; try more data.readers, data.stage or data.cache",
    "checkpoint": "waiting for checkpoints; try a larger checkpoint.every",
    "communication": "in communication; try a larger batch_size or, between hosts, compression: bfloat16",
    "evaluation": "in validation and tests; try a larger validation.every",
    "other": "in hooks and logging; try a larger log_every",
    "compute": "computing; try more ranks, xla: trial or precision: mixed_bfloat16",
}


def busy_seconds(seconds: dict[str, float]) -> float:
    """The time in which a rank holds the others up, rather than waits for them."""
    return seconds["data"] + seconds["compute"] + seconds["other"]


def mean_split(ranks: list[dict[str, float]]) -> dict[str, float]:
    return {part: statistics.fmean(seconds[part] for seconds in ranks) for part in PARTS}


def bottleneck(ranks: list[dict[str, float]], hosts: list[str]) -> str:
    """One sentence on what limits the run, and the setting to try."""
    mean = mean_split(ranks)
    total = sum(mean.values()) or 1
    slowest = max(range(len(ranks)), key=lambda rank: busy_seconds(ranks[rank]))
    others = ranks[:slowest] + ranks[slowest + 1 :]
    lead = (
        (busy_seconds(ranks[slowest]) - statistics.median(map(busy_seconds, others))) / total if others else 0
    )
    if lead > _STRAGGLING:
        is_reading = ranks[slowest]["data"] / total > lead / 2
        advice = (
            "check its storage, or try data.stage" if is_reading else "check that host's load and its hooks"
        )
        return (
            f"Bottleneck: rank {slowest} on {hosts[slowest]}, for which the others wait {lead:.0%} of the "
            f"time; {advice}."
        )
    part = max(_LIMITS, key=lambda part: mean[part] / _LIMITS[part])
    part = part if mean[part] / total > _LIMITS[part] else "compute"
    name = "storage" if part == "data" else part
    return f"Bottleneck: {name}, with {mean[part] / total:.0%} of the time spent {_ADVICE[part]}."
