"""The sizes of the experiments, and how each model is trained."""

import dataclasses
from collections.abc import Callable

from measureflow.core.objective import Head
from measureflow.flow.driver import initial_state, run
from measureflow.flow.flow import Flow
from measureflow.flow.result import Result
from measureflow.flow.schedules import Cosine
from measureflow.flow.steppers import Adam
from measureflow.icl import TransformerRisk


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: int = 0
    steps: int = 2000
    evaluation_size: int = 2**15
    reference_prompts: int = 100_000  # for the best gradient steps
    depths: tuple[int, ...] = (1, 2, 3, 4)
    pools: tuple[int, ...] = (2, 8, 32, 1024)  # each divides the last
    lengths: tuple[int, ...] = (3, 10, 30)
    noises: tuple[float, ...] = (0.1, 0.3, 1.0)
    readouts: tuple[str, ...] = ("1 linear layer", "2 softmax heads", "3 linear layers", "ridge")
    index_dims: tuple[int, ...] = (8, 16, 32)
    index_ranks: tuple[int, ...] = (2, 3, 4)
    index_lengths: tuple[int, ...] = (4, 8, 16, 32, 64, 128, 256)
    index_steps: int = 6000
    curve_prompts: int = 256

    def train(
        self,
        risk: TransformerRisk,
        width: int = 1,
        *,
        step_size: float = 0.02,
        records: int = 1,
        start_head: Callable[[Head], Head] = lambda head: head,
    ) -> Result:
        flow = Flow(risk, Adam(step_size, schedule=Cosine(self.steps)))
        state = initial_state(flow, risk.prior, width, self.seed)
        state = dataclasses.replace(state, head=start_head(state.head))
        return run(flow, state, steps=self.steps, record_every=max(1, self.steps // records))
