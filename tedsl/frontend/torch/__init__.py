"""What needs PyTorch. Nothing imports it until PyTorch itself calls, or its tensors are passed."""
