"""Operators on windows and coordinates of images, other than convolutions."""
