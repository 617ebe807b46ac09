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
    trigger_seeds: int = 8
    ratio_steps: int = 2000
    adaptive_width: int = 500
    adaptive_steps: int = 6000
    escape_features: tuple[int, ...] = (2, 3, 4, 6, 8, 12)
    escape_dims: tuple[int, ...] = (8, 16, 32, 64, 128)
    rate_features: tuple[int, ...] = (2, 3, 5)
    rate_steps: int = 20_000
    feature_steps: int = 1500
    task_counts: tuple[int, ...] = (4, 16, 64, 256, 1024)  # each divides the last
    task_draws: int = 12
    task_steps: int = 300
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
