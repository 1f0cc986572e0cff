"""What a model file is written with: a task, a network and a recipe. Names no framework."""

from mpibench.workload.definition import Recipe, Workload
from mpibench.workload.tasks import Adversarial, Classification, LanguageModelling, MaskedMultiLabel

__all__ = ["Adversarial", "Classification", "LanguageModelling", "MaskedMultiLabel", "Recipe", "Workload"]
