"""tedsl: declare a tensor computation, rewrite its loops, and get fast x86 or ARM code."""

from tedsl import te, tir
from tedsl.backend.threads import get_num_threads, set_num_threads
from tedsl.driver.build import build
from tedsl.errors import (
    BoundsError,
    CallError,
    DeclarationError,
    IntrinsicError,
    LimitError,
    ModelError,
    ScheduleError,
    TargetError,
    TedslError,
)
from tedsl.lower.pipeline import lower
from tedsl.target import Target
