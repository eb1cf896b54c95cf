"""Models: `Model`, the providers that it reaches, their prices and their errors."""
