"""A folder for `sys.path` or PYTHONPATH. A Python that has it first gets graphrt from `import onnxruntime`."""
