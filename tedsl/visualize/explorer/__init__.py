"""The explorer page: its frame, its styles and its scripts."""
