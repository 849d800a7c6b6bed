"""Memory reuse: views, stage order, in-place proofs, and the plan of homes and offsets."""
