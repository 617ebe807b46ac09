from . import gallery, icl, landscape, parts, sparse, supervised, testing
from .core.measure import Measure
from .core.objective import Objective
from .errors import ComputationError, InputError, MeasureflowError, MeasureflowWarning
from .fewshot.contrasts import contrast
from .fewshot.estimator import FewShotRegressor
from .fewshot.explanation import explain
from .fewshot.scorer import FewShotScorer
from .fewshot.suggestion import suggest
from .flow.driver import run
from .flow.events import BirthDeath, Event, Jump, Perturbation
from .flow.flow import Flow, State
from .flow.langevin import Langevin
from .flow.lbfgs import LBFGS
from .flow.muon import Muon
from .flow.optax_stepper import OptaxStepper
from .flow.result import Result
from .flow.schedules import Cosine, Piecewise
from .flow.steppers import Adam, GradientDescent, Position, StepContext, Stepper
from .flow.triggers import AdaptivePlateau, DensityRatio, Every, Plateau, Trigger, TriggerContext
from .landscape import EigenStep
from .landscape.svgd import SVGD
from .learnability import check
from .networks.network import Network
from .papers.reproduction import reproduce
from .runs.comparison import compare
from .runs.diagnosis import diagnose
from .runs.loaded import load
from .runs.single import resume, run_config
from .runs.sweeps.sweep import sweep

__version__: str

__all__ = [
    "LBFGS",
    "SVGD",
    "Adam",
    "AdaptivePlateau",
    "BirthDeath",
    "ComputationError",
    "Cosine",
    "DensityRatio",
    "EigenStep",
    "Event",
    "Every",
    "FewShotRegressor",
    "FewShotScorer",
    "Flow",
    "GradientDescent",
    "InputError",
    "Jump",
    "Langevin",
    "Measure",
    "MeasureflowError",
    "MeasureflowWarning",
    "Muon",
    "Network",
    "Objective",
    "OptaxStepper",
    "Perturbation",
    "Piecewise",
    "Plateau",
    "Position",
    "Result",
    "State",
    "StepContext",
    "Stepper",
    "Trigger",
    "TriggerContext",
    "check",
    "compare",
    "contrast",
    "diagnose",
    "explain",
    "gallery",
    "icl",
    "landscape",
    "load",
    "parts",
    "reproduce",
    "resume",
    "run",
    "run_config",
    "sparse",
    "suggest",
    "supervised",
    "sweep",
    "testing",
]
