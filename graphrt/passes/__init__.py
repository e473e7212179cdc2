"""Rules over the one graph, and the pipeline that orders them."""
