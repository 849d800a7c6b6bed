"""Lowering: from a schedule to a loop program with every buffer placed."""
