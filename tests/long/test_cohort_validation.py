"""No simulated cohort is refused when its tables are read as a user's."""

import pytest

from simstudy import InputError, load_study, read_cohort
from simstudy.study.shipped import list_shipped_studies
from simstudy.study.study import draw_replicate

REPLICATE_COUNT = 200


@pytest.mark.parametrize("name", sorted(list_shipped_studies()))
def test_no_cohort_of_a_shipped_scenario_is_refused(name):
    study, refusals = load_study(name), []
    for scenario in study.scenarios:
        for replicate in range(1, REPLICATE_COUNT + 1):
            cohort = draw_replicate(scenario, study.settings.seed, replicate)
            try:
                read_cohort(
                    cohort.visits, cohort.patients, model=cohort.model, keep=cohort.covariates
                )
            except InputError as error:
                refusals.append(f"{scenario.name}, replicate {replicate}: {error}")
    print(f"{name}: {len(study.scenarios) * REPLICATE_COUNT} cohorts, {len(refusals)} refused")
    assert not refusals
