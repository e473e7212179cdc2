"""The parts of `fuse`: a graph that can be patched, a pattern matcher, and the fusions by family."""
