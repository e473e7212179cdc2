"""From raw data to results: the recipe, the readers, a module for each task, and finetune, predict and evaluate."""
