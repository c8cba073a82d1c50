"""Which GPU a number in `devices` means."""

import os

from hvdtrain.errors import InputError
from hvdtrain.launch.sweeps.sweep_settings import Slot


def gpu_names(slots: list[Slot]) -> dict[int, str]:
    """Each number's entry for a trial's CUDA_VISIBLE_DEVICES. No trial gets a GPU that the sweep lacks."""
    numbers = sorted({device for slot in slots for device in slot if isinstance(device, int)})
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return {number: str(number) for number in numbers}
    granted = [entry.strip() for entry in visible.split(",") if entry.strip()]
    if all(0 <= number < len(granted) for number in numbers):
        return {number: granted[number] for number in numbers}
    if all(str(number) in granted for number in numbers):
        return {number: str(number) for number in numbers}
    raise InputError(
        f"devices names the GPUs {numbers}, but CUDA_VISIBLE_DEVICES={visible} grants {len(granted)}. "
        "Count from 0 within that list, or ask the scheduler for more GPUs."
    )
