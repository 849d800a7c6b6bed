"""Writes a kernel to files that C programs use."""

from tedsl.driver.export.header import check_name
from tedsl.driver.export.writing import export_library, library_paths, save
