"""The published equations, against the paper, brute force and another NHANES III."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from simstudy.copd import predict_copd
from simstudy.copd.grades import GRADES, compute_reference_fev1

PATIENT = {"age": 55, "sex": "male", "weight": 75, "height": 1.70, "fev1": 2.75}
EXAMPLE = PATIENT | {"smoking": "continuous", "oconnor": -12.73}
LITRES = ["mean", "lower", "upper", "latent_lower", "latent_upper"]


@pytest.mark.parametrize(
    ("smoking", "change", "grades"),
    [
        ("continuous", [-70, -128, -11], [0.09, 0.84, 0.07]),
        ("sustained", [-40, -98, 18], [0.37, 0.63, 0.0]),
    ],
)
def test_predict_copd_matches_published_example(smoking, change, grades):
    last = predict_copd(**EXAMPLE | {"smoking": smoking}).summary.iloc[0]
    actual = last[["change_ml", "change_ml_latent_lower", "change_ml_latent_upper"]].tolist()
    assert actual == pytest.approx(change, abs=1)
    merged = [last["mild"], last["moderate"], last["severe"] + last["very_severe"]]
    assert merged == pytest.approx(grades, abs=0.01)
    assert (last["equation"], last["outside_population"], last["notes"]) == ("full", False, "")


def test_predict_copd_default_interval_is_for_a_measurement():
    last = predict_copd(**EXAMPLE).summary.iloc[0]
    assert [last["change_ml_lower"], last["change_ml_upper"]] == pytest.approx([-132, -7], abs=0.5)


def test_earlier_measurement_reduces_variance_as_published():
    def compute_widths(**inputs):
        years = predict_copd(**EXAMPLE, years=[1, 2], **inputs).years
        return (years["latent_upper"] - years["latent_lower"]).to_numpy()

    ratio = compute_widths(measurements={-1: 2.8}) / compute_widths()
    assert 1 - ratio**2 == pytest.approx([0.38, 0.30], abs=0.005)
    assert 1 - ratio == pytest.approx([0.21, 0.16], abs=0.005)


def get_published_coefficients(equation, age, male, weight, height, smoker, intermittent, oconnor):
    """Level, slope, curvature, quitting jump, D and var e, typed again from the source."""
    if equation == "fev1_alone":
        return 2.7594, -0.04314, -0.00093, 0, [[0.3988, -0.00048], [-0.00048, 0.000941]], 0.01724
    x = np.array(
        [
            1,
            age,
            male,
            weight,
            height,
            height * height,
            age * height * height,
            smoker,
            intermittent,
            oconnor,
        ]
    )
    if equation == "full":
        level = [1.4212, -0.00519, 0.4625, -0.00011, -1.7603, 1.8931, -0.0082, -0.07722, -0.04131]
        slope = [-177.9, 2.313, -8.86, 0.149, 74.13, 11.39, -0.92, -25.79, -10.02, 0.195]
        covariance = [[0.09728, 0.000597], [0.000597, 0.000749]]
        return x @ [*level, 0.002613], x @ slope / 1000, -0.00044, 0.02735, covariance, 0.01703
    level = [1.4258, -0.00482, 0.4828, -0.00041, -1.8759, 1.9527, -0.00837, -0.07634, -0.04159, 0]
    slope = [-179.5, 2.358, -7.39, 0.127, 66.8, 15.65, -0.94, -25.52, -10.23, 0]
    covariance = [[0.1008, 0.000873], [0.000873, 0.000769]]
    return x @ level, x @ slope / 1000, -0.00044, 0.0283, covariance, 0.01703


@given(
    equation=st.sampled_from(["full", "no_oconnor", "fev1_alone"]),
    age=st.floats(35, 60),
    male=st.booleans(),
    weight=st.floats(50, 110),
    height=st.floats(1.55, 1.9),
    smoking=st.sampled_from(["continuous", "intermittent", "sustained"]),
    jump=st.floats(0, 0.2),
    measurements=st.dictionaries(
        st.sampled_from([-4, -1, -0.5, 0.25, 1, 3, 6]), st.floats(2.6, 3.2)
    ),
)
def test_predict_copd_equals_conditional_multivariate_normal(
    equation, age, male, weight, height, smoking, jump, measurements
):
    inputs = {"fev1": 2.9, "jump": jump, "ipratropium": True}
    if equation != "fev1_alone":
        inputs |= {"age": age, "male": male, "weight": weight, "height": height, "smoking": smoking}
    if equation == "full":
        inputs["oconnor"] = -20
    result = predict_copd(measurements=measurements, years=[2, 7.5], **inputs)

    smoking_indicators = smoking == "continuous", smoking == "intermittent"
    level, slope, curvature, quitting, covariance, error = get_published_coefficients(
        equation, age, male, weight, height, *smoking_indicators, -20
    )
    smokers_slope = get_published_coefficients(equation, age, male, weight, height, 1, 0, -20)[1]
    t = np.array([2, 7.5, 0, *measurements])
    mean = level + np.where(t < 0, smokers_slope, slope) * t + curvature * t**2
    mean += (t > 0) * (jump + 0.03371 + quitting * (smoking == "sustained"))
    z = np.column_stack([np.ones(len(t)), t])
    joint = z @ np.array(covariance) @ z.T
    gain = np.linalg.solve(joint[2:, 2:] + error * np.eye(len(t) - 2), joint[2:, :2]).T
    mean = mean[:2] + gain @ ([2.9, *measurements.values()] - mean[2:])
    latent = np.diag(joint[:2, :2] - gain @ joint[2:, :2])

    expected = [mean, *norm.interval(0.95, mean, np.sqrt(latent + error))]
    expected += norm.interval(0.95, mean, np.sqrt(latent))
    np.testing.assert_allclose(result.years[LITRES].T, expected, atol=1e-10)
    rapid = norm.cdf(-0.04, (mean[1] - 2.9) / 7.5, np.sqrt(latent[1]) / 7.5)
    assert result.summary["rapid_decline"][0] == pytest.approx(rapid)
    assert result.summary["equation"][0] == equation


def test_compare_equals_separate_predictions():
    common = EXAMPLE | {"measurements": {-3: 2.9}}
    compared = predict_copd(**common | {"smoking": "intermittent"}, compare=True).years
    assert compared["smoking"].unique().tolist() == ["intermittent", "continuous", "sustained"]
    for smoking, rows in compared.groupby("smoking", observed=True):
        individual = predict_copd(**common | {"smoking": smoking}).years
        np.testing.assert_allclose(rows[LITRES], individual[LITRES])


def test_later_measurements_do_not_shrink_the_gain_from_quitting():
    """They were made while smoking, so they are no evidence of a quitter's fast decline."""

    def compute_gain(**inputs):
        return np.diff(predict_copd(**EXAMPLE, compare=True, **inputs).summary["change_ml"])[0]

    assert compute_gain(measurements={2: 2.6, 5: 2.4}) == pytest.approx(compute_gain(), abs=1.5)


@pytest.mark.parametrize("male", [0, 1])
@pytest.mark.parametrize("group", [0, 1, 2])
@pytest.mark.filterwarnings("ignore:The inplace keyword")  # in pyspiro's own code
def test_compute_reference_fev1_matches_pyspiro(male, group):
    nhanes = pytest.importorskip("pyspiro").HANKINSON_1999()
    sex = nhanes.Sex.MALE if male else nhanes.Sex.FEMALE
    for age in (20, 37.5, 55, 66, 80):
        for cm in (158, 165.5, 172):
            arguments = sex.value, age, cm, group + 1, nhanes.Parameters.FEV1.value, 2.0
            expected = (nhanes.lln(*arguments) + nhanes.uln(*arguments)) / 2  # its percent() rounds
            actual = compute_reference_fev1(*map(np.array, (age, cm / 100, float(male), group)))
            assert actual == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("target", "upper"), [("latent", "latent_upper"), ("measurement", "upper")]
)
def test_grades_use_attained_age(target, upper):
    woman = EXAMPLE | {"sex": "F", "height": 1.6, "fev1": 1.3, "ethnicity": "African American"}
    last = predict_copd(**woman, years=8, chances_of=target).summary.iloc[0]
    reference = 0.3433 - 0.01283 * 63 - 0.000097 * 63**2 + 0.00010846 * 160**2
    sd = (last[upper] - last["mean"]) / norm.ppf(0.975)
    edges = norm.cdf(np.array([np.inf, 0.8, 0.5, 0.3, -np.inf]) * reference, last["mean"], sd)
    assert last[list(GRADES)].tolist() == pytest.approx(-np.diff(edges))


def test_table_prediction_equals_individual_predictions():
    patients = [
        EXAMPLE,
        {"fev1": 2.1},
        PATIENT | {"smoking": "sustained", "sex": "female", "jump": 0.05},
        PATIENT | {"weight": None, "smoking": "sustained"},
    ]
    measurements = [{-1: 2.8}, {}, {1: 2.7, 2: 2.7}, {3: 2.5}]
    visits = [(index, *pair) for index, pairs in enumerate(measurements) for pair in pairs.items()]
    batch = predict_copd(
        pd.DataFrame(patients).assign(id=range(4)),
        measurements=pd.DataFrame(visits[::-1], columns=["id", "time", "fev1"]),
        compare=True,
    )
    individual = [
        predict_copd(**patient, measurements=pairs, compare=True).years
        for patient, pairs in zip(patients, measurements, strict=True)
    ]
    numbers = [*LITRES, *GRADES]
    np.testing.assert_allclose(batch.years[numbers], pd.concat(individual)[numbers], atol=1e-12)
    equations = batch.summary.drop_duplicates("id")["equation"].tolist()
    assert equations == ["full", "fev1_alone", "no_oconnor", "fev1_alone"]
    assert batch.summary["notes"].iloc[-1] == "Without weight, only FEV1 is used."


def test_predict_copd_clips_volumes_at_zero():
    years = predict_copd(**EXAMPLE | {"fev1": 0.8}, years=25, allow_extreme="years").years
    assert years[LITRES].min().min() == 0
