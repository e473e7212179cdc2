"""Fine-tuning on optax."""

from graphrt.training.call import train
from graphrt.training.loop import Trained

__all__ = ["Trained", "train"]
