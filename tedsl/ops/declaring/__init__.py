"""What the operators share: checks, sizes, axes, broadcasting and what they require of a call."""
