"""The elements of a displayed result."""

from collections.abc import Iterable

import pandas as pd
from htmltools import HTML, Tag, TagChild, tags
from matplotlib.figure import Figure

from simstudy.rendering.page import embed_figure, render_html_table


def create_tile(name: str, value: str, unit: str, detail: str, css_class: str) -> Tag:
    """Create a tile that highlights one value."""
    return tags.div(
        tags.div(name, class_="name"),
        tags.div(tags.strong(value), " ", unit),
        tags.div(detail, class_="soft"),
        class_=f"tile {css_class}",
    )


def create_overview(tiles: Iterable[Tag], frame: pd.DataFrame, footnote: str, table_id: str) -> Tag:
    """Create a panel with `tiles` above the table `frame`."""
    return create_card(
        "Prediction",
        tags.div(*tiles, class_="tiles"),
        tags.div(render_table(frame), id=table_id),
        create_footnote(footnote),
    )


def create_card(title: str, *content: TagChild, card_id: str | None = None) -> Tag:
    return tags.section(tags.h2(title), *content, class_="panel", id=card_id)


def create_footnote(text: str) -> Tag:
    return tags.p(text, class_="soft")


def render_table(frame: pd.DataFrame, caption: str = "", labels: int = 1) -> HTML:
    return HTML(render_html_table(frame, caption, labels=labels))


def render_figure(figure: Figure, description: str) -> HTML:
    return HTML(embed_figure(figure, description))


def create_alert(title: str, messages: Iterable[TagChild], severity: str = "danger") -> Tag:
    items = [tags.li(message) for message in messages]
    return tags.div(
        tags.strong(title), tags.ul(*items), class_=f"alert alert-{severity}", role="alert"
    )


def create_placeholder(title: str, *content: TagChild) -> Tag:
    """Create the panel that is shown until there are results."""
    return tags.div(tags.h2(title), *content, class_="panel placeholder-panel")
