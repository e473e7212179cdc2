"""What binds ops to the native kernels, for both executors."""
