"""A landmark Cox model with lifelines.

    simstudy check examples/landmark.py --set landmark=2

Patients who are still followed at the landmark time are compared by their latest FEV1 then. That
value is noisy and grows stale, so the association comes out too weak, and the check says so.
"""

from lifelines import CoxPHFitter

from simstudy import FitError


def estimate(cohort, rng, landmark=1.0):
    if list(cohort.model.markers) != ["fev1"] or cohort.time_varying is not None:
        raise FitError("unsupported model", "It takes fev1 alone, and no time-varying covariate.")
    visits, patients = cohort.visits, cohort.patients
    latest = visits[visits["time"] <= landmark].groupby("id")["fev1"].last()
    at_risk = patients[patients["time"] > landmark].join(latest, on="id", how="inner")
    if not at_risk["event"].any():
        raise FitError("no events", "Choose an earlier landmark.")

    columns = ["time", "event", "fev1", "age_c", "severe"]
    cox = CoxPHFitter().fit(at_risk[columns], duration_col="time", event_col="event")
    names = {"fev1": "assoc.value", "age_c": "hazard.age_c", "severe": "hazard.severe"}
    return cox.summary.rename(index=names)
