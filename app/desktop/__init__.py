"""Living on a desktop: launchers, the log, one window per user, and crash reports.

Only `launching`, `instance`, `about`, `dialogs` and `crashes` import Qt.
"""
