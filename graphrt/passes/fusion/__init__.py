"""A pattern matcher, and the fusions by family."""
