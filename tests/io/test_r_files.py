"""Files that R writes are read as R holds them, and R reads the CSV files that we write."""

import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

from simstudy import InputError
from simstudy.io.tables import parse_numbers, read_table, write_csv

pytestmark = pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R")

WRITE_FILES = r"""
d <- data.frame(
  id = c(7, 12, 13), fev1 = c(2.751, NA, 0.5),
  site = c("Saint Malo", "a, b", "\u0141\u00f3d\u017a"),
  seen = as.Date(c("2020-01-02", NA, "2021-03-04")),
  grade = factor(c("severe", "mild", NA), c("severe", "mild")), smoker = c(TRUE, NA, FALSE)
)
write.table(d, "table.txt")
write.table(d, "no-row-names.txt", row.names = FALSE)
write.table(d, "tabs.txt", sep = "\t", quote = FALSE)
write.table(d, "commas.txt", sep = ",")
write.table(d, "decimal-commas.txt", dec = ",")
write.csv(d, "table.csv")
write.csv2(d, "semicolons.csv")
write.csv(d, gzfile("table.csv.gz"))
saveRDS(d, "table.rds")
saveRDS(d, "xz.rds", compress = "xz")
saveRDS(list(1), "list.rds")
saveRDS(data.frame(
  at = as.POSIXct("2020-01-02 00:30", tz = "Asia/Tokyo"), span = as.difftime(2, units = "weeks")
), "times.rds")
if (requireNamespace("haven", quietly = TRUE)) {
  haven::write_sas(d, "table.sas7bdat")
  d$fev1[2] <- haven::tagged_na("a")
  d$height <- haven::labelled(c(170, 999, 165), c(unknown = 999))
  haven::write_dta(d, "table.dta")
  saveRDS(tibble::as_tibble(d), "tibble.rds")
}
"""
TEXT_FILES = [
    "table.txt",
    "no-row-names.txt",
    "tabs.txt",
    "commas.txt",
    "decimal-commas.txt",
    "table.csv",
    "semicolons.csv",
    "table.csv.gz",
]
TYPED_FILES = ["table.rds", "xz.rds", "tibble.rds", "table.dta", "table.sas7bdat"]


def run_r(script, directory, locale):
    (directory / "script.R").write_text(script)
    environment = os.environ | {"LC_ALL": locale}
    subprocess.run(["Rscript", "script.R"], cwd=directory, env=environment, check=True)


@pytest.fixture(scope="module")
def read_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("r")
    run_r(WRITE_FILES, directory, "C.UTF-8")

    def read_named_file(name):
        if not (directory / name).exists():
            pytest.skip("needs the R package haven")
        return read_table(directory / name, text=["id"])

    return read_named_file


@pytest.mark.parametrize("name", TEXT_FILES + TYPED_FILES)
def test_values_match_the_data_frame(read_file, name):
    frame = read_file(name)
    assert frame["id"].tolist() == ["7", "12", "13"]
    assert frame["site"].tolist() == ["Saint Malo", "a, b", "Łódź"]
    np.testing.assert_array_equal(frame["fev1"], [2.751, np.nan, 0.5])
    np.testing.assert_array_equal(parse_numbers(frame["smoker"]), [1, np.nan, 0])


@pytest.mark.parametrize("name", TYPED_FILES)
def test_dates_are_typed(read_file, name):
    expected = [pd.Timestamp("2020-01-02"), pd.NaT, pd.Timestamp("2021-03-04")]
    assert read_file(name)["seen"].tolist() == expected


@pytest.mark.parametrize("name", ["table.rds", "table.dta"])
def test_factors_keep_their_level_order(read_file, name):
    grade = read_file(name)["grade"].cat
    assert (grade.categories.tolist(), grade.codes.tolist()) == (["severe", "mild"], [0, 1, -1])


def test_partly_labelled_stata_column_stays_numeric(read_file):
    assert read_file("table.dta")["height"].tolist() == [170, 999, 165]


def test_rds_times_keep_their_zone_and_unit(read_file):
    expected = [pd.Timestamp("2020-01-02 00:30", tz="Asia/Tokyo"), pd.Timedelta(days=14)]
    frame = read_file("times.rds")
    assert frame.iloc[0].tolist() == expected
    assert frame["at"].dt.day[0] == 2


def test_rds_without_a_data_frame_is_refused(read_file):
    with pytest.raises(InputError, match="holds no data frame"):
        read_file("list.rds")


def test_r_reads_written_csv_in_the_c_locale(tmp_path):
    frame = pd.DataFrame(
        {
            "site": ["Łódź", 'a, "b"', "=1+1"],
            "converged": [True, False, True],
            "covered": pd.array([True, None, False], "boolean"),
            "flag": [True, None, False],
            "se": [0.1, np.nan, np.inf],
        }
    )
    write_csv(frame, tmp_path / "t.csv")
    script = r"""
    d <- read.csv("t.csv", encoding = "UTF-8")
    writeLines(format(c(
      identical(names(d), c("site", "converged", "covered", "flag", "se")),
      identical(d$site, c("\u0141\u00f3d\u017a", 'a, "b"', "'=1+1")),
      identical(d$converged, c(TRUE, FALSE, TRUE)),
      identical(d$covered, c(TRUE, NA, FALSE)),
      identical(d$flag, c(TRUE, NA, FALSE)),
      identical(d$se, c(0.1, NA, Inf))
    )), "checks.txt")
    """
    run_r(script, tmp_path, "C")
    assert (tmp_path / "checks.txt").read_text().split() == ["TRUE"] * 6
