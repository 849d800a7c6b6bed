"""Random schedules of random programs, compared with NumPy.

A case is the text of a short script, so a failure prints as its own reproducer. `programs` writes
the declarations, `schedules` legal scheduling calls, and `careless` any calls at all. `check` runs
the script twice, once with tedsl and once with the NumPy stand-in of `reference`.
"""
