"""The command line. Each command is the function `command` in the module of its name.

A command's module imports little at its top, and only the module of the command that runs is loaded.
"""

import atexit
import gc
import os
import sys
import warnings
from importlib import import_module
from typing import Annotated

import typer

from affinec.errors import AffinecError, caller_keywords, printable

COMMANDS = ("check", "compile", "inspect", "run", "convert", "spec", "checksum", "calibrate", "doctor")


def _show_version(wanted: bool) -> None:
    if wanted:
        print("affinec", import_module("affinec").__version__)
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Compile affine shard maps to transfer programs, and run them."""


def _format_warning(message: object, *_where: object, **_line: object) -> str:
    return printable(f"warning: {message}") + "\n"


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
        # The process is ours. A large spec makes millions of objects that stay alive, so collect seldom: in a command
        # that only compiles never, and not at the end.
        gc.set_threshold(0 if arguments[:1] in (["check"], ["compile"], ["inspect"], ["spec"]) else 1_000_000)
        atexit.register(gc.freeze)
        warnings.formatwarning = _format_warning
    # Typer's boxed help shows a flag as if it took a value, so the help is plain.
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True, rich_markup_mode=None)
    app.callback()(_root)
    for name in [name for name in COMMANDS if [name] == arguments[:1]] or COMMANDS:
        app.command(name)(import_module(f"affinec.cli.{name}").command)
    try:
        with caller_keywords(()):
            app(arguments, prog_name="affinec")
    except AffinecError as error:
        sys.exit(f"error[{error.code}]: {error}")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        sys.exit(printable(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"))
    except MemoryError:
        sys.exit("error: out of memory")
