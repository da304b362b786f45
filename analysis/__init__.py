"""Labelled arrays in, labelled results out. Nothing here needs a model."""

from analysis.probing import fit_probe, probe
from analysis.task import Underpowered

__all__ = ["Underpowered", "fit_probe", "probe"]
