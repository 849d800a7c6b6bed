"""Speed, measured against peers and the hardware's limit in one run. See docs/performance.md."""
