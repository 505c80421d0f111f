"""The layers of neural networks, composed of reductions and maps."""
