"""Joint fits as JSON files, which hold the model and no patient rows."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from simstudy.core import limits
from simstudy.core.arrays import FloatArray
from simstudy.core.errors import InputError
from simstudy.core.fit import Fit
from simstudy.core.hazard_ratios import HazardRatioContext, derive_ratio_context
from simstudy.core.version import __version__
from simstudy.io.files import check_overwrite, write_atomically
from simstudy.models.joint import JointModel
from simstudy.models.serialization import deserialize_model, serialize_model
from simstudy.prediction.migration import migrate_format_1
from simstudy.prediction.training import FittedModel, TrainingSummary, summarize_training

_DOCUMENT_KIND, _FORMAT_VERSION = "simstudy joint fit", 2
_MAX_FILE_BYTES = 50_000_000
_MAX_POSTERIOR_DRAWS = 1024
_SAVE_HINT = "Create a saved fit with: simstudy fit --save FILE"
_COLUMNS = ("estimate", "se", "lower", "upper")


@dataclass(frozen=True, eq=False, repr=False)
class SavedFit(Fit[JointModel]):
    """A fit that was read from a file. It has `training` instead of `cohort`."""

    training: TrainingSummary = field(default_factory=TrainingSummary)


def get_training_summary(fit: Fit[FittedModel] | FittedModel) -> TrainingSummary:
    """Return the summary that a saved copy of `fit` holds. A bare model has an empty one."""
    if isinstance(fit, SavedFit):
        return fit.training
    return summarize_training(fit) if isinstance(fit, Fit) else TrainingSummary()


def get_joint_fit(fit: Fit | str | Path) -> Fit[JointModel]:
    """Return `fit`, loaded if it is a path, after checking that it is a converged joint fit."""
    if isinstance(fit, str | Path):
        fit = load_fit(fit)
    if not isinstance(getattr(fit, "model", None), JointModel):
        raise InputError(
            "This function needs a joint model as `fit`. Fit one with estimator='joint'."
        )
    if not fit.converged:
        raise InputError(f"`fit` has not converged ({fit.reason}). Simplify the model and refit.")
    return cast(Fit[JointModel], fit)


def infer_model_ratio_context(
    model: JointModel, estimates: Mapping[str, float]
) -> HazardRatioContext:
    """Derive the labels and typical values of hazard ratios for a fit that has no cohort."""
    specification, strata = model.specification, model.hazards[0].strata
    markers = specification.markers
    return derive_ratio_context(
        {key: estimates[key.name] for key in specification.keys},
        {x.response: centre for x, centre in zip(markers.submodels, markers.centres, strict=True)},
        strata.variables[0] if strata else None,
        markers.time_varying,
    )


def save_fit(fit: Fit, path: str | Path, overwrite: bool = False) -> None:
    """Write a joint fit as JSON, for `load_fit`, `simstudy predict` and the web calculator.

    Parameters
    ----------
    fit
        A converged joint fit. The file keeps its model, its read options and the rounded ranges
        of its columns and follow-up. It holds no patient rows.
    path
        The file to write.
    overwrite
        Replace the file if it exists.

    Raises
    ------
    InputError
        If `fit` is not a converged joint fit, or `path` exists without `overwrite`.
    """
    fit = get_joint_fit(fit)
    check_overwrite(path, overwrite=overwrite)
    rows = zip(*(_replace_non_finite(getattr(fit, column)) for column in _COLUMNS), strict=True)
    draws = fit.model.posterior_draws
    document = {
        "kind": _DOCUMENT_KIND,
        "format": _FORMAT_VERSION,
        "written_by": f"simstudy {__version__}",
        "estimator": fit.estimator,
        "loglik": _replace_non_finite(fit.loglik),
        "likelihood": fit.likelihood,
        "counts": {name: int(count) for name, count in fit.counts.items()},
        "notes": fit.notes,
        "parameters": {
            name: dict(zip(_COLUMNS, row, strict=True))
            for name, row in zip(fit.parameters, rows, strict=True)
        },
        "covariance": _replace_non_finite(fit.covariance),
        "model": serialize_model(_round_time_span(fit.model)),
        "posterior_draws": None if draws is None else draws[:_MAX_POSTERIOR_DRAWS].tolist(),
        "ratio_context": fit.ratio_context and fit.ratio_context.to_dict(),
        "training": get_training_summary(fit).model_dump(mode="json"),
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n", "utf-8")


def load_fit(path: str | Path) -> Fit[JointModel]:
    """Read a fit that `save_fit` or `simstudy fit --save` wrote, in this or an earlier format.

    Parameters
    ----------
    path
        The JSON file. Nothing in it is executed.

    Returns
    -------
    Fit
        It gives the predictions of the original, and has no `cohort`.

    Raises
    ------
    InputError
        If the file is missing, damaged, or of a later format.
    """
    if not Path(path).is_file():
        raise InputError(f"There is no file '{path}'. {_SAVE_HINT}")
    limits.check_limit(_MAX_FILE_BYTES, Path(path).stat().st_size, "bytes", _SAVE_HINT)
    try:
        document = json.loads(Path(path).read_bytes())
    except ValueError, RecursionError:
        document = None
    if not isinstance(document, dict) or document.get("kind") != _DOCUMENT_KIND:
        raise InputError(f"'{path}' is not a saved fit. {_SAVE_HINT}")
    if document.get("format") not in (1, _FORMAT_VERSION):
        raise InputError(
            f"'{path}' has format {document.get('format')!r}, and this release reads formats up "
            f"to {_FORMAT_VERSION}. Update simstudy."
        )
    try:
        if document["format"] == _FORMAT_VERSION:
            return _parse_document(document)
        fit = _parse_document(migrate_format_1(document))
        ranges = summarize_training(fit).ranges
        return replace(fit, training=fit.training.model_copy(update={"ranges": ranges}))
    except KeyError as error:
        reason = f"it lacks the entry {error}"
    except LookupError, TypeError, AttributeError:
        reason = "an entry has the wrong type or length"
    except ValueError as error:
        reason = str(error).rstrip(".")
    raise InputError(f"'{path}' is damaged: {reason}. Save the fit again.")


def _parse_document(document: dict[str, Any]) -> SavedFit:
    model, table = deserialize_model(document["model"]), document["parameters"]
    names = model.specification.names
    if sorted(table) != sorted(names):
        raise ValueError("`parameters` does not match `model`")
    if not (np.isfinite(model.theta).all() and np.isfinite(model.covariance).all()):
        raise ValueError("`model` has non-finite values")
    if (model.covariance.diagonal() < 0).any():
        raise ValueError("`model` has a negative variance")
    if document["posterior_draws"] is not None:
        draws = np.array(document["posterior_draws"], dtype=float)
        if draws.shape[1:] != model.theta.shape or not np.isfinite(draws).all():
            raise ValueError("`posterior_draws` does not match `model`")
        model = replace(model, posterior_draws=draws)
    estimate, se, lower, upper = (
        np.array([table[name][column] for name in names], dtype=float) for column in _COLUMNS
    )
    indices, expected = (
        model.specification.regular_indices,
        model.specification.to_reported(model.theta)[0],
    )
    if not np.allclose(estimate[indices], expected[indices], rtol=1e-9, atol=0):
        raise ValueError("the estimates were edited; use stated_model to set parameter values")
    saved_context = document["ratio_context"]
    if saved_context is None:
        context = infer_model_ratio_context(model, dict(zip(names, estimate.tolist(), strict=True)))
    else:
        context = HazardRatioContext.from_dict(saved_context)
    return SavedFit(
        tuple(names),
        estimate,
        se,
        lower,
        upper,
        np.array(document["covariance"], dtype=float).reshape(len(names), len(names)),
        estimator=str(document["estimator"]),
        loglik=math.nan if document["loglik"] is None else float(document["loglik"]),
        likelihood=str(document["likelihood"]),
        notes=tuple(map(str, document["notes"])),
        counts={name: int(count) for name, count in document["counts"].items()},
        model=model,
        keys=model.specification.keys,
        ratio_context=context,
        training=TrainingSummary.parse(document["training"], "training"),
    )


def _round_time_span(model: JointModel) -> JointModel:
    """Round `first_entry` and `follow_up` outwards, since each is one patient's time.

    They keep two digits of the span, or of the time if that is smaller. A positive `first_entry`
    therefore stays positive, and still marks delayed entry.
    """

    def round_time(time: float, round_to_integer: Callable[[float], int]) -> float:
        if not 0 < time < math.inf:
            return time
        digits = 1 - math.floor(math.log10(min(time, model.follow_up - model.first_entry)))
        return round(round_to_integer(round(time * 10.0**digits, 6)) * 10.0**-digits, digits)

    first_entry = round_time(model.first_entry, math.floor)
    return replace(model, first_entry=first_entry, follow_up=round_time(model.follow_up, math.ceil))


def _replace_non_finite(values: FloatArray | float | None) -> Any:
    """Convert to lists, with None for NaN and infinity, which JSON lacks."""
    array = np.asarray(values, dtype=float)
    return np.where(np.isfinite(array), array, np.array(None)).tolist()
