"""Joint models as JSON values, for saved fits."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from simstudy.formula.design import Design
from simstudy.models.associations import ASSOCIATIONS
from simstudy.models.baselines import BASELINES
from simstudy.models.families import FAMILIES
from simstudy.models.hazard import Association, Hazard
from simstudy.models.joint import JointModel, JointSpecification
from simstudy.models.longitudinal import LongitudinalSubmodel
from simstudy.models.markers import MarkerSet


def serialize_model(model: JointModel) -> dict[str, Any]:
    markers = model.specification.markers
    return {
        "markers": [
            {
                "response": x.response,
                "fixed": x.fixed.to_dict(),
                "random": x.random.to_dict(),
                "centre": centre,
                "family": x.family.name,
                "offset": x.offset,
                "has_variability": x.has_variability,
                "has_serial_errors": x.has_serial_errors,
            }
            for x, centre in zip(markers.submodels, markers.centres, strict=True)
        ],
        "is_block_diagonal": markers.is_block_diagonal,
        "has_frailty": markers.has_frailty,
        "time_varying": sorted(markers.time_varying),
        "hazards": [_serialize_hazard(hazard) | {"lag": model.lag} for hazard in model.hazards],
        "theta": model.theta.tolist(),
        "covariance": model.covariance.tolist(),
        "follow_up": model.follow_up if math.isfinite(model.follow_up) else None,
        "first_entry": model.first_entry,
    }


def deserialize_model(saved: Mapping[str, Any]) -> JointModel:
    submodels = tuple(
        LongitudinalSubmodel(
            x["response"],
            Design.from_dict(x["fixed"]),
            Design.from_dict(x["random"]),
            family=FAMILIES[x["family"]],
            offset=x["offset"],
            has_variability=x["has_variability"],
            has_serial_errors=x["has_serial_errors"],
        )
        for x in saved["markers"]
    )
    centres = tuple(float(x["centre"]) for x in saved["markers"])
    markers = MarkerSet(
        submodels,
        centres,
        saved["is_block_diagonal"],
        frozenset(saved["time_varying"]),
        saved["has_frailty"],
    )
    specification = JointSpecification(
        markers, tuple(_deserialize_hazard(x, markers) for x in saved["hazards"])
    )
    size = len(specification.keys)
    theta = np.array(saved["theta"], dtype=float).reshape(size)
    covariance = np.array(saved["covariance"], dtype=float).reshape(size, size)
    follow_up = float(saved["follow_up"] or math.inf)
    return JointModel(specification, theta, covariance, follow_up, float(saved["first_entry"]))


def _serialize_hazard(hazard: Hazard) -> dict[str, Any]:
    return {
        "name": hazard.process,
        "baseline": hazard.baseline.name,
        "knots": list(hazard.baseline.knots),
        "flat_until": hazard.baseline.flat_until,
        "is_gap_time": hazard.is_gap_time,
        "covariates": hazard.covariates.to_dict(),
        "strata": hazard.strata and hazard.strata.to_dict(),
        "links": [
            {"kind": structure.name, "by": modifier and modifier.to_dict(), "marker": index}
            for structure, modifier, index in hazard.associations
        ],
    }


def _deserialize_hazard(saved: Mapping[str, Any], markers: MarkerSet) -> Hazard:
    baseline = BASELINES[saved["baseline"]](tuple(saved["knots"]), float(saved["flat_until"]))
    covariates = Design.from_dict(saved["covariates"])
    strata = saved["strata"] and Design.from_dict(saved["strata"])
    associations = tuple(
        Association(
            ASSOCIATIONS[entry["kind"]].from_lag(float(saved["lag"])),
            entry["by"] and Design.from_dict(entry["by"]),
            int(entry["marker"]),
        )
        for entry in saved["links"]
    )
    return Hazard(
        saved["name"], baseline, covariates, strata, associations, markers, saved["is_gap_time"]
    )
