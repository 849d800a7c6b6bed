"""What a scheduled stage computes, reads and stores, and whether its loops keep the answer."""
