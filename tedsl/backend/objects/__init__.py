"""Reads and patches the few fields of ELF and Mach-O files that tedsl needs."""
