"""A flow's graph, and the extension that takes the model's turn with it."""
