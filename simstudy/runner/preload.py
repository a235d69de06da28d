"""Imported by the fork server, so that its workers start with the libraries already loaded.

The libraries are loaded with their thread pools disabled: only a process with one thread can be
forked safely.
"""

import gc
import os
import signal
from importlib import import_module

from simstudy.runner.worker import WORKER_ENVIRONMENT

_MODULES = (
    "llvmlite.binding",
    "psutil",
    "threadpoolctl",
    "simstudy.runner.batch",
    "simstudy.simulation.cf",
    "simstudy.estimators.cox",
    "simstudy.estimators.joint",
    "simstudy.estimators.mixed",
)


def _preload_modules() -> None:
    # The application's own process pools share this server, so its settings are restored.
    environment = dict(os.environ)
    interrupt_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(WORKER_ENVIRONMENT)
    gc.disable()
    for module in _MODULES:
        import_module(module)
    gc.freeze()
    gc.enable()
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, interrupt_handler)


_preload_modules()
