"""Devices, planning, compiling, caching and gradients."""
