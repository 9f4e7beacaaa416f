"""Widgets that show the session and forward edits to it."""
