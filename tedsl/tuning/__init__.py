"""The tuner: a search over knobs, with each candidate checked and timed in its own process."""
