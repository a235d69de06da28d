"""Rearranging the tables of predictions for display and export."""

from collections.abc import Mapping

import pandas as pd

from simstudy.models.families import Binomial
from simstudy.models.joint import JointModel
from simstudy.models.longitudinal import MixedModel


def split_by_marker(table: pd.DataFrame, model: JointModel) -> dict[str, pd.DataFrame]:
    """Split the result of `predict_marker` into a table for each of `model`'s markers."""
    names = [marker.response for marker in model.markers]
    if len(names) == 1:
        return {names[0]: table}
    return {name: table[table["marker"] == name].drop(columns="marker") for name in names}


def join_predictions(
    risk: pd.DataFrame, forecasts: Mapping[str, pd.DataFrame], recurrent: pd.DataFrame | None
) -> pd.DataFrame:
    """Join the markers' forecasts and any recurrent events to the risks, for each cause alike."""
    tables = {
        f"marker_{name}_" if len(forecasts) > 1 else "marker_": table.loc[:, "mean":"latent_upper"]
        for name, table in forecasts.items()
    }
    if recurrent is not None:
        tables["recurrent_"] = recurrent.loc[:, "expected_count":"probability_upper"]
    columns = [
        table.loc[table.index.repeat(len(risk) // len(table))]
        .add_prefix(prefix)
        .set_index(risk.index)
        for prefix, table in tables.items()
    ]
    return risk.drop(columns="caution").join([*columns, risk["caution"]])


def describe_marker(marker: MixedModel) -> str:
    """Name the quantity whose mean a marker's forecast gives."""
    if marker.family.has_sigma:
        return marker.response
    quantity = "probability" if isinstance(marker.family, Binomial) else "count"
    offset = f", where {marker.offset} is 0" if marker.offset else ""
    return f"{marker.response} ({quantity}{offset})"
