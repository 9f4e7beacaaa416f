"""Living on a desktop: launchers, the log, one window per user, and crash reports.

Only `instance`, `dialogs` and `crashes` import Qt.
"""
