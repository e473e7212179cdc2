"""The two executors, `direct/` and `compiled/`, and what they share: devices, plans, inputs and weights."""
