"""The calculator as one Shiny app. Inputs are held in memory while their page is open."""

from pathlib import Path

from htmltools import Tag, tags
from shiny import App, Inputs, Outputs, Session, ui

from simstudy.copd.result import RESEARCH_ONLY
from simstudy.prediction.saved import load_fit
from simstudy.web import components, copd_page, risk_page
from simstudy.web.page import STYLE_PATH

_CONTENT_POLICY = "default-src 'self' data: 'unsafe-inline' 'unsafe-eval'"


def calculator(fit: str | Path | None = None) -> App:
    """Create the calculator as a Shiny app.

    Parameters
    ----------
    fit
        The path of a saved joint fit, which the risk page opens with.

    Returns
    -------
    shiny.App

    Raises
    ------
    InputError
        If `fit` is not a readable saved fit.
    """
    initial = None if fit is None else risk_page.RiskCalculator(Path(fit).name, load_fit(fit))

    def start_session(inputs: Inputs, outputs: Outputs, session: Session) -> None:
        copd_page.register_outputs(inputs, outputs, session)
        risk_page.register_outputs(inputs, outputs, session, initial)

    return App(_create_document(fit is not None), start_session)


def _create_document(has_fit: bool) -> Tag:
    head = ui.head_content(
        tags.meta({"http-equiv": "Content-Security-Policy"}, content=_CONTENT_POLICY),
        tags.link(rel="icon", href="data:,"),
        ui.include_css(STYLE_PATH, method="inline"),
    )
    remedy = "The calculator has stopped. Start it again with simstudy serve, and reload this page."
    disconnected = components.create_alert("Disconnected", [remedy])
    disconnected.attrs.update(id="disconnected", hidden=True)
    tabs = ui.navset_underline(
        ui.nav_panel("FEV1 in COPD", copd_page.create_page(), value="copd"),
        ui.nav_panel("Risk from a joint fit", risk_page.create_page(), value="risk"),
        selected="risk" if has_fit else "copd",
    )
    content = tags.main(
        tags.h1("simstudy"),
        tags.p(f"{RESEARCH_ONLY} Nothing that you enter is stored.", class_="research"),
        disconnected,
        tabs,
        tags.div(id="status", role="status", class_="visually-hidden"),
    )
    script = ui.include_js(Path(__file__).with_name("client.js"), method="inline")
    return ui.page_bootstrap(head, content, script, title="simstudy calculator", lang="en")
