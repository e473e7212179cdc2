"""Reading users' files, and preparing what they hold for a model."""
