"""Loss scaling for float16, steered by the global outcome of each update."""

from dataclasses import dataclass

_GROWTH_STEPS = 2000


@dataclass
class LossScale:
    value: float = 1.0
    is_dynamic: bool = False
    good_steps: int = 0

    @classmethod
    def for_run(cls, precision: str, batch_size: int) -> "LossScale":
        if precision != "mixed_float16":
            return cls()
        # The usual 2**15 is for a mean loss, and ours is a sum.
        return cls(2.0 ** (15 - batch_size.bit_length()), is_dynamic=True)

    def observe(self, was_finite: bool) -> None:
        if self.is_dynamic:
            self.good_steps = self.good_steps + 1 if was_finite else 0
            if not was_finite or self.good_steps % _GROWTH_STEPS == 0:
                self.value = min(self.value * (2 if was_finite else 0.5), 2.0**24)
