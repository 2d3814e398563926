"""The convolution algorithms that compete with PyTorch's default."""
