"""Readers of the data that people have: folders of pictures, label files, and tables of texts."""
