"""`tedsl.jit`: Python functions of tensors, called on arrays."""
