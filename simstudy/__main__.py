"""The entry point of the `simstudy` command: settings for a quick start, and then the command."""

import gc
import os

lazy from simstudy.cli import app


def run_command() -> None:
    # Garbage collection during imports and at exit would cost a third of a short run.
    gc.set_threshold(200_000)
    # Otherwise pydantic reads the metadata of every installed package in search of plug-ins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        app.main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    run_command()
