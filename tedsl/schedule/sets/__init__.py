"""The bridge to isl: expressions become sets, and sets become loops, conditions and boxes."""
