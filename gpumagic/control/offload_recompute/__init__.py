"""Run parts of a model on another device, or twice, so that it fits."""
