"""The state of random generators, so that a second run draws what the first did."""

import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]
"""How to read a generator's state, and how to set it."""


def of_object(value: Any) -> Accessors | None:
    """None for anything but a generator of Python's, NumPy's or PyTorch's."""
    numpy = sys.modules.get("numpy.random")
    if isinstance(value, torch.Generator) or (numpy and isinstance(value, numpy.RandomState)):
        return value.get_state, value.set_state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if numpy and isinstance(value, numpy.Generator):
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    return None


def of_process(devices: Iterable[torch.device]) -> list[Accessors]:
    found: list[Accessors] = [(random.getstate, random.setstate), (torch.get_rng_state, torch.set_rng_state)]
    if numpy := sys.modules.get("numpy.random"):
        found.append((numpy.get_state, numpy.set_state))
    return found + [_of_device(device) for device in devices if device.type not in ("cpu", "meta")]


def _of_device(device: torch.device) -> Accessors:
    module = torch.get_device_module(device.type)
    return lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)
