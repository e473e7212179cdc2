"""The compiled executor: a program is traced through the kernel table, and XLA compiles it for each signature."""
