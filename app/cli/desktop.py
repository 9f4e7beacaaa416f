"""`tensorweld desktop`: the launcher, and what a bug report needs."""

from __future__ import annotations

from typer import Typer

from .terminal import say

desktop = Typer(
    name="desktop", help="Add or remove the launcher, or print diagnostics.", no_args_is_help=True
)


@desktop.command()
def install() -> None:
    """Add a launcher and file types for this user."""
    from ..desktop.launcher import install_launcher

    say(f"Added {install_launcher()}")


@desktop.command()
def uninstall() -> None:
    """Remove the launcher and file types. Settings and models stay."""
    from ..desktop.launcher import uninstall_launcher

    uninstall_launcher()
    say("Removed the launcher and file types")


@desktop.command()
def diagnostics() -> None:
    """Print versions, devices and the end of the log, without user names or folders."""
    from ..desktop.diagnostics import diagnostics as report
    from ..desktop.hardware import describe_devices

    say(report(describe_devices()))
