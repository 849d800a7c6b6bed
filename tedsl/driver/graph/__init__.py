"""Builds a host graph: units, with the branches, loops and measured sizes between them."""

from tedsl.driver.graph.building import build_graph
