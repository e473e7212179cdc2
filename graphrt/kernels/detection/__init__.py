"""The heads of object detectors: boxes, regions of interest, and choosing among them."""
