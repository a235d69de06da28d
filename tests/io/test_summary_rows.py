from io import StringIO

import numpy as np
import pandas as pd
import pytest

from simstudy import InputError
from simstudy.io.summary_rows import check_summary_rows

PATIENTS = "id,age,fev1\nP1,50,2.5\nP2,61,3.1\nP3,58,1.9\nP4,44,2.2\n"
ESTIMATES = "estimator,estimate,se\nmean,1.1,0.2\nmean,1.4,0.3\njoint,0.9,0.2\njoint,1.3,0.4\n"


def parse_csv(content):
    return pd.read_csv(StringIO(content))


@pytest.mark.parametrize(
    "row",
    ["Total,213,9.7", "MEAN:,53,2", "SD,7.7,0.5", "All patients,,", "Total (n=4),,", ",213,9.7"],
)
def test_summary_row_of_patients_is_named(row):
    with pytest.raises(InputError, match=r"The patients file has a summary row.*data row 5 \("):
        check_summary_rows(parse_csv(PATIENTS + row), "id", table_name="The patients file")


@pytest.mark.parametrize("row", ["Average,1,1", ",1.175,0.275", ",1.18,", ",4.7,1.1"])
def test_summary_row_of_estimates_without_replicate_column_is_named(row):
    with pytest.raises(InputError, match="data row 5"):
        check_summary_rows(parse_csv(ESTIMATES + row), label_columns=["estimator"])


def test_row_of_means_in_numeric_table_is_named():
    frame = parse_csv(PATIENTS + ",53.25,2.425").drop(columns="id")
    with pytest.raises(InputError, match=r"data row 5 \(53.25, 2.425\)"):
        check_summary_rows(frame)


@pytest.mark.parametrize(
    ("content", "id_column"),
    [
        (ESTIMATES, None),
        ("estimator,estimate\njoint,1\nmean,2\n", None),
        ("replicate,estimator,estimate\n1,joint,1\n2,joint,3\n1,mean,2\n", "replicate"),
        ("id,age\nAB,50\nSD,60\nMax,40\n", "id"),
        (PATIENTS + "P5,53.25,2.425", "id"),
        ("age,fev1\n50,3\n70,2\n60,2.5\n", None),
    ],
)
def test_records_that_resemble_summaries_are_accepted(content, id_column):
    frame = parse_csv(content)
    labels = frame.columns.intersection(["estimator"])
    assert check_summary_rows(frame, id_column, label_columns=labels) is None


def test_random_tables_are_accepted():
    generator = np.random.default_rng(0)
    for row_count in generator.integers(2, 30, 200):
        frame = pd.DataFrame(generator.normal(50, 10, (row_count, 3)).round(1))
        assert check_summary_rows(frame) is None
