"""The program file, the checkpoint file, and durable writes."""
