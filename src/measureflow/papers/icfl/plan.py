"""The sizes of the experiments."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Plan:
    figure1: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # keys set on its presets
    figure1_seeds: int = 3
    escape_seeds: int = 20
    escape_steps: int = 1000
    visit_every: int = 5
    widths: tuple[int, ...] = (16, 64, 256, 1024)  # the last stands for the limit
    width_seeds: int = 3
    width_steps: int = 100
    draws: int = 200  # of networks from the teacher, and of prompts
    lengths: tuple[int, ...] = (10, 30, 100, 300, 1000, 3000)
    trained_width: int = 200
    training_steps: int = 300
    speeds: tuple[float, ...] = (0.1, 1, 10, 100, 1000)
    head_width: int = 60
    timescale_steps: int = 10_000
    three_layer_steps: int = 4000
