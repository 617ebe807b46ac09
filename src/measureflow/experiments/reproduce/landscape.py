"""What ``reproduce icfl --full`` adds: the paper's theorems, each put to a measurement."""

import jax

from measureflow.experiments.reproduce import landscape_heads, landscape_limits, landscape_saddle
from measureflow.experiments.reproduce.sections import Section, Update


def sections(update: Update) -> list[Section]:
    builders = (
        landscape_saddle.escape,
        landscape_saddle.homotopy,
        landscape_limits.width,
        landscape_limits.prompt_length,
        landscape_heads.timescale,
        landscape_heads.three_layer,
    )
    with jax.enable_x64(True):
        return [build(update) for build in builders]
