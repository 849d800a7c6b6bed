"""Loads an exported library into Python."""

from tedsl.driver.library.loading import extra_of, load_library, load_module
