"""What a case can return: one folder for each kind. Importing a kind registers it."""

from parity.core.subject import Subject
from parity.subjects.functions import Derivatives, Pair
from parity.subjects.jax import JaxModel
from parity.subjects.keras import KerasModel
from parity.subjects.script.subject import Script
from parity.subjects.torch import TorchModule

__all__ = ["Derivatives", "JaxModel", "KerasModel", "Pair", "Script", "Subject", "TorchModule"]
