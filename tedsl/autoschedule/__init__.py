"""The automatic scheduler: plain declarations in, public scheduling calls out.

It reads access relations, types and the target. Its calls go through the same checks as a user's,
so a poor choice here costs speed and never the answer. `scheduler.py` lists the steps.
"""
