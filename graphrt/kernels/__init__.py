"""The kernel table and the built-in ops, one file per family. Importing this package registers them."""
