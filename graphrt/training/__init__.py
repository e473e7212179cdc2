"""Fine-tuning on optax."""
