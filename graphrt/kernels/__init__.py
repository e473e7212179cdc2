"""The kernel table and the built-in ops, a folder for each family. A family is imported when a program names it."""
