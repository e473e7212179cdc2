"""The native kernels as JAX calls them, with their backward passes. Only the optimiser emits these ops."""
