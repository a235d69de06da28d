"""The search for the number of patients that gives a power, by simulation.

Pilot runs extrapolate the mean test statistic to a first guess. Five sizes around it then give a
power curve, and a null scenario the type I error. Each stage is an ordinary run in a directory of
its own, and depends only on the results before it, so that a repeated search resumes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import Field
from scipy.special import ndtri

from simstudy.core.errors import InputError, format_list, suggest_choice
from simstudy.core.estimands import ESTIMAND_PREFIX, Estimand, LinearContrast, parse_estimand
from simstudy.core.inference import Z_95, compute_critical_value
from simstudy.core.limits import MAX_PATIENTS, MAX_REPLICATES
from simstudy.core.options import Options
from simstudy.metrics.power_curve import PowerCurve
from simstudy.plugins import load_estimator
from simstudy.plugins.parameter_names import NAME_PATTERN
from simstudy.report.sample_size import SampleSizeEstimate
from simstudy.runner.outputs import StudyRun
from simstudy.runner.pool import start_fork_server
from simstudy.runner.running import run
from simstudy.study.load import StudySource, load_study, vary_generator
from simstudy.study.null_scenario import find_null_values
from simstudy.study.study import Scenario, Study

_MIN_PATIENTS = 10
_PILOT_REPLICATE_COUNT = 50
_MAX_PILOT_COUNT = 8
_MAX_PILOT_FACTOR = 8
"""The most that one pilot changes the size by."""
_MAX_EXTRAPOLATION_FACTOR = 2.5
"""A pilot within this factor of its own guess is the last."""
_CURVE_FACTORS = (0.6, 0.8, 1.0, 1.2, 1.5)
_MAX_CURVE_COUNT = 4


class _SearchOptions(Options):
    power: float = Field(ge=0.5, le=0.99)
    alpha: float = Field(gt=0, lt=0.5)
    replicates: int = Field(ge=100, le=MAX_REPLICATES)
    max_patients: int = Field(ge=_MIN_PATIENTS, le=MAX_PATIENTS)
    size_key: str


def estimate_sample_size(
    study: StudySource,
    estimand: str | Estimand | Mapping[str, Any] | None = None,
    *,
    estimator: str | None = None,
    scenario: str | int | None = None,
    power: float = 0.8,
    alpha: float = 0.05,
    null: Mapping[str, Any] | None = None,
    replicates: int = 2000,
    max_patients: int = 20_000,
    size_key: str = "patients",
    out: str | Path | None = None,
    seed: int | None = None,
    jobs: int | None = None,
    scheduler: Any = None,
    progress: bool = True,
) -> SampleSizeEstimate:
    """Search by simulation for the number of patients that gives a power.

    The test rejects if the estimator's interval excludes 0. Power counts only rejections in the
    direction of the effect, and a failed fit does not reject.

    Parameters
    ----------
    study
        A shipped study's name, a file, a dict with a file's keys, or a `Study`.
    estimand
        The name of one of the study's estimands, a parameter's name, or an estimand itself. By
        default, the study's only estimand or parameter.
    estimator
        One of the study's estimators, or a built-in's name. By default, the study's only one.
    scenario
        A name, a number from 1, or `factor=level` parts. By default, the study's only one.
    power
        The target, from 0.5 to 0.99.
    alpha
        The two-sided significance level. For another than 0.05, the 95% limits are rescaled about
        the estimate by the ratio of the normal quantiles.
    null
        The scenario keys under which the truth is 0, such as ``{"marker.time:treated": 0}``. By
        default, a built-in generator's coefficients of the arm or of the parameter are set to 0.
    replicates
        The total for the power curve. The type I error gets half as many.
    max_patients
        The largest size to search.
    size_key
        The generator's option that holds the number of patients.
    out
        The output directory, from which a repeated search resumes. By default,
        outputs/NAME-sample-size.
    seed, jobs, scheduler, progress
        As for `run`.

    Returns
    -------
    SampleSizeEstimate
        `patients` with its Monte Carlo interval, `type_1_error`, and the power `curve`.

    Raises
    ------
    InputError
        If an argument is invalid or ambiguous, the estimator does not target the estimand, its
        truth is 0, or no size up to `max_patients` gives the power.
    """
    if scheduler is None:
        start_fork_server()
    options = _SearchOptions.parse(
        {
            "power": power,
            "alpha": alpha,
            "replicates": replicates,
            "max_patients": max_patients,
            "size_key": size_key,
        }
    )
    study = load_study(study).with_settings(seed=seed)
    study = _narrow_study(study, estimand, estimator, scenario)
    directory = Path(f"outputs/{study.name}-sample-size" if out is None else out).expanduser()
    run_stage = partial(
        run, jobs=jobs, scheduler=scheduler, summary=False, report=False, progress=progress
    )
    search = _SampleSizeSearch(study, options, null, directory, run_stage)
    result = search.find_sample_size()
    result.write_files()
    return result


def _narrow_study(
    study: Study,
    estimand: str | Estimand | Mapping[str, Any] | None,
    estimator: str | None,
    scenario: str | int | None,
) -> Study:
    """Return the study with one scenario, one estimator and one parameter."""
    scenario = scenario or _get_only_choice("scenario", [x.name for x in study.scenarios])
    estimator = estimator or _get_only_choice("estimator", list(study.estimators))
    method = study.estimators.get(estimator) or load_estimator(estimator, {}, study.directory)
    estimand = estimand or _get_only_choice("estimand", study.settings.parameters)
    if not isinstance(estimand, str):
        estimands = {"target": parse_estimand(estimand)}
    else:
        name = estimand.removeprefix(ESTIMAND_PREFIX)
        estimands = {key: x for key, x in study.settings.estimands.items() if key == name}
        is_parameter = name in study.settings.parameters or NAME_PATTERN.fullmatch(name)
        if not estimands and study.settings.estimands and not is_parameter:
            hint = suggest_choice(name, study.settings.estimands)
            raise InputError(f"estimand: the study has no '{name}'. {hint}")
    parameters = tuple(ESTIMAND_PREFIX + name for name in estimands) or (estimand,)
    changes = {"estimands": estimands, "parameters": parameters, "precision": None}
    return replace(
        study,
        scenarios=[study.get_scenario(scenario)],
        estimators={estimator: method},
        settings=study.settings.model_copy(update=changes),
        measures={},
    )


def _get_only_choice(argument: str, choices: Sequence[str]) -> str:
    if len(choices) != 1:
        names = f", one of: {format_list((repr(x) for x in choices), 20)}" if choices else ""
        raise InputError(f"Give `{argument}` (--{argument}){names}.")
    return choices[0]


@dataclass(frozen=True)
class _Stage:
    """One run's estimates of the parameter, with a row for each fit that has an interval."""

    rows: pd.DataFrame
    replicate_count: int

    @property
    def truth(self) -> float:
        return float(self.rows["truth"].mean())


class _SampleSizeSearch:
    def __init__(
        self,
        study: Study,
        options: _SearchOptions,
        null: Mapping[str, Any] | None,
        directory: Path,
        run_study: Callable[..., StudyRun],
    ) -> None:
        self._study = study
        self._options = options
        self._directory = directory
        self._run_study = run_study
        (self._scenario,) = study.scenarios
        (self._estimator,) = study.estimators
        (self._parameter,) = study.settings.parameters
        self._critical_value = compute_critical_value(1 - options.alpha)
        self._is_null_given = bool(null)
        estimand = next(iter(study.settings.estimands.values()), None)
        self._null_values = null or find_null_values(
            self._scenario.generator, estimand or LinearContrast(weights={self._parameter: 1})
        )
        self._build_scenario(options.max_patients, self._null_values)  # validates the keys

    def find_sample_size(self) -> SampleSizeEstimate:
        centre, sign = self._run_pilots()
        for _ in range(_MAX_CURVE_COUNT):
            curve = self._simulate_power(centre, sign)
            sizes = curve["patients"].to_numpy(float)
            trials = curve["replicates"].to_numpy(float)
            model = PowerCurve.from_counts(sizes, curve["power"].to_numpy() * trials, trials)
            solution = model.solve_size(self._options.power)
            if solution and sizes[0] <= solution[0] <= sizes[-1]:
                break
            is_too_small = curve["power"].mean() < self._options.power
            guess = solution[0] if solution else centre * (2 if is_too_small else 0.5)
            centre = self._limit_size(float(np.clip(guess, centre / 3, 3 * centre)), centre)
        else:
            raise InputError(
                f"Power does not cross {self._options.power:g} between {sizes[0]:,.0f} and "
                f"{sizes[-1]:,.0f} patients, where it is {format_list(curve['power'].round(2))} "
                f"and {curve['failed'].sum():,} fits failed. Raise `replicates`, or lower `power`."
            )
        size, lower, upper = solution
        error, error_mcse = self._simulate_type_1_error(math.ceil(size))
        return SampleSizeEstimate(
            patients=math.ceil(size),
            lower=math.floor(lower),
            upper=math.ceil(upper),
            power=self._options.power,
            alpha=self._options.alpha,
            type_1_error=error,
            type_1_error_mcse=error_mcse,
            scenario=self._scenario.name,
            estimator=self._estimator,
            parameter=self._parameter,
            curve=curve.assign(fitted=model.compute_power(sizes)),
            model=model,
            directory=self._directory,
        )

    def _run_pilots(self) -> tuple[int, float]:
        """Return a first guess of the size, and the sign of the effect."""
        size = min(len(self._study.simulate_cohort()), self._options.max_patients)
        target = self._critical_value + ndtri(self._options.power)
        for _ in range(_MAX_PILOT_COUNT):
            stage = self._run_stage("pilot", [size], _PILOT_REPLICATE_COUNT)
            if stage.truth == 0:
                raise InputError(
                    f"The truth of {self._parameter} is 0 in scenario '{self._scenario.name}', so "
                    "no sample size gives a power. Choose a scenario with an effect."
                )
            rows = stage.rows
            statistic = (2 * Z_95 * rows["estimate"] / (rows["upper"] - rows["lower"])).median()
            sign = math.copysign(1, statistic if math.isnan(stage.truth) else stage.truth)
            factor = (target / max(sign * statistic, 1e-3)) ** 2
            limited = float(np.clip(factor, 1 / _MAX_PILOT_FACTOR, _MAX_PILOT_FACTOR))
            if abs(math.log(factor)) < math.log(_MAX_EXTRAPOLATION_FACTOR):
                return int(np.clip(size * factor, _MIN_PATIENTS, self._options.max_patients)), sign
            size = self._limit_size(size * limited, size)
        return size, sign

    def _limit_size(self, size: float, previous: int) -> int:
        """Clip `size` to the range of the search. Raise if `previous` was at that limit already."""
        max_size, subject = self._options.max_patients, f"a power of {self._options.power:g}"
        if size > previous >= max_size:
            raise InputError(
                f"{max_size:,} patients do not give {subject} for {self._parameter}. Increase "
                "`max_patients`, or check the size and the sign of the effect."
            )
        if size < previous <= _MIN_PATIENTS:
            raise InputError(f"Under {_MIN_PATIENTS} patients give {subject}. Check the effect.")
        return int(np.clip(size, _MIN_PATIENTS, max_size))

    def _simulate_power(self, centre: int, sign: float) -> pd.DataFrame:
        sizes = [round(centre * factor) for factor in _CURVE_FACTORS]
        stage = self._run_stage("curve", sizes, math.ceil(self._options.replicates / len(sizes)))
        by_size = (self._test_estimates(stage.rows) == sign).groupby(stage.rows["patients"])
        counts = by_size.agg(["sum", "size"]).reindex(sizes, fill_value=0)
        power = counts["sum"].to_numpy() / stage.replicate_count
        columns = {
            "patients": sizes,
            "replicates": stage.replicate_count,
            "failed": stage.replicate_count - counts["size"].to_numpy(),
            "power": power,
            "mcse": np.sqrt(power * (1 - power) / stage.replicate_count),
        }
        return pd.DataFrame(columns)

    def _simulate_type_1_error(self, size: int) -> tuple[float, float] | tuple[None, None]:
        if not self._null_values:
            return None, None
        stage = self._run_stage("null", [size], self._options.replicates // 2, self._null_values)
        if not self._is_null_given and stage.truth != 0:  # a default must be confirmed
            return None, None
        if abs(stage.truth) > 0:
            raise InputError(
                f"null: the truth of {self._parameter} is {stage.truth:.3g} under these values. "
                "Give values that make it 0."
            )
        rate = np.count_nonzero(self._test_estimates(stage.rows)) / stage.replicate_count
        return float(rate), math.sqrt(rate * (1 - rate) / stage.replicate_count)

    def _test_estimates(self, rows: pd.DataFrame) -> pd.Series[int]:
        """Return 1 or -1 where the interval lies above or below 0, and otherwise 0."""
        estimate, scale = rows["estimate"], self._critical_value / Z_95
        lower, upper = (estimate + scale * (rows[x] - estimate) for x in ("lower", "upper"))
        return (lower > 0).astype(int) - (upper < 0).astype(int)

    def _build_scenario(self, size: int, values: Mapping[str, Any]) -> Scenario:
        key = self._options.size_key
        generator = vary_generator(self._study, self._scenario, {**values, key: size})
        return Scenario(f"{key}={size}", generator, {key: size})

    def _run_stage(
        self,
        name: str,
        sizes: Sequence[int],
        replicate_count: int,
        values: Mapping[str, Any] = frozendict(),
    ) -> _Stage:
        scenarios = [self._build_scenario(size, values) for size in sizes]
        label = f"{name}-{sizes[len(sizes) // 2]}"
        study = replace(self._study, name=label, scenarios=scenarios, source={})
        estimates = self._run_study(
            study, self._directory / label, replicates=replicate_count
        ).estimates
        rows = estimates[
            (estimates["parameter"] == self._parameter) & (estimates["lower"] < estimates["upper"])
        ]
        if rows.empty:
            raise InputError(self._explain_missing_estimates(study, estimates))
        size_by_name = {x.name: size for x, size in zip(scenarios, sizes, strict=True)}
        return _Stage(
            rows.assign(patients=rows["scenario"].astype(str).map(size_by_name)), replicate_count
        )

    def _explain_missing_estimates(self, study: Study, estimates: pd.DataFrame) -> str:
        problem = f"{self._estimator} gives no interval for {self._parameter}."
        if not estimates["converged"].any():
            first = estimates.iloc[0]
            return f"{problem} Every fit failed, first with: {first['reason']}. {first['detail']}"
        names = estimates["parameter"].dropna().unique().tolist()
        if self._parameter in names or study.settings.estimands:
            return f"{problem} Choose an estimator that estimates it with an SE."
        return f"{problem} {suggest_choice(self._parameter, names)}"
