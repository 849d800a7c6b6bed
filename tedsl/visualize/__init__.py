"""`visualize_ir`: every step from the declaration to the assembly, as text and as a page."""
