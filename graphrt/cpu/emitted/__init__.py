"""The ops that only passes emit. Their names start with an underscore, and they are never saved."""
