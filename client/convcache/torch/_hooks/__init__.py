"""Finds a model's convolutions, and makes its layers run the chosen algorithms."""
