"""Fine-tuning on optax."""

from graphrt.training.loop import Trained, train

__all__ = ["Trained", "train"]
