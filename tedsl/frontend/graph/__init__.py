"""A network while it is being declared: its values, its conditions and its layers."""
