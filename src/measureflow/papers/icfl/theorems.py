"""What ``reproduce icfl --full`` adds: the paper's theorems, each put to a measurement."""

import jax

from measureflow.papers.icfl import expressivity, heads, limits, rates, saddle, triggers
from measureflow.papers.icfl.plan import Plan
from measureflow.papers.sections import Section, Update


def sections(update: Update, plan: Plan | None = None) -> list[Section]:
    builders = (
        saddle.escape,
        triggers.density_ratio,
        triggers.adaptive,
        rates.escape_time,
        saddle.homotopy,
        rates.lowest_band,
        expressivity.attention_alone,
        expressivity.barron_norm,
        expressivity.task_gap,
        limits.width,
        limits.prompt_length,
        heads.timescale,
        heads.three_layer,
    )
    with jax.enable_x64(True):
        return [build(plan or Plan(), update) for build in builders]
