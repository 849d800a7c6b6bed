"""Passes on the loop IR: each a pure function from one program to the next."""
