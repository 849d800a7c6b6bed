"""TVM's `error` module. tedsl's own errors are at the top, as `tedsl.ScheduleError`."""

from tedsl.errors import TedslError as TVMError

__all__ = ["TVMError"]
