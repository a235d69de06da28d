"""`simstudy serve`: the web calculator."""

from contextlib import suppress
from pathlib import Path
lazy import webbrowser
lazy from threading import Thread

from simstudy.core.errors import import_extra
lazy from simstudy.web.app import calculator
lazy from simstudy.web.server import run_server


def execute_command(
    fit: Path | None = None, /, *, port: int = 8765, host: str = "127.0.0.1", browser: bool = True
) -> None:
    """Open the calculator for FEV1 in COPD, and for risk from a saved joint fit.

    Parameters
    ----------
    fit
        A saved joint fit for the risk page. One can also be opened on the page.
    port
        The port to listen on. 0 selects any free port.
    host
        The address to listen on. The default is reached only from this computer.
    browser
        Open the page in a browser.
    """
    import_extra("shiny", "web")

    def report_address(url: str, is_loopback: bool) -> None:
        print(f"The calculator is at {url} (Ctrl-C stops it).", flush=True)
        if not is_loopback:
            print("Others on the network can use it, with no password or encryption.", flush=True)
        if browser:
            Thread(target=webbrowser.open, args=[url], daemon=True).start()

    app = calculator(fit)
    with suppress(KeyboardInterrupt):
        run_server(app, host, port, report_address)
