"""The joint likelihood written out from its definition, sharing no code with the package."""

from itertools import combinations, pairwise, product

import numpy as np
from scipy.special import logsumexp

from simstudy import Cohort

TIME_FUNCTIONS = {  # value, slope and area
    "intercept": (lambda t: 1 + 0 * t, lambda t: 0 * t, lambda t: t),
    "time": (lambda t: t, lambda t: 1 + 0 * t, lambda t: t**2 / 2),
    "I(time**2)": (lambda t: t**2, lambda t: 2 * t, lambda t: t**3 / 3),
    "pmax(time - 2, 0)": (
        lambda t: np.maximum(t - 2, 0),
        lambda t: 1.0 * (t > 2),
        lambda t: np.maximum(t - 2, 0) ** 2 / 2,
    ),
}


def build_arbitrary_cohort(seed, patient_count=21, delayed=False):
    """Draw data of plausible scale from no particular model; a likelihood is defined for any."""
    rng = np.random.default_rng(seed)
    entry = rng.uniform(0, 2, patient_count) * (rng.random(patient_count) < 0.8) * delayed
    time = entry + rng.uniform(0.3, 4, patient_count)
    dropout = np.arange(patient_count) % 4 == 1
    dropout_time = np.where(
        dropout, entry + (time - entry) * rng.uniform(0.3, 1, patient_count), time
    )
    visit_counts = np.arange(patient_count) % 5  # includes patients with 0 and 1 measurements
    patient_index = np.repeat(np.arange(patient_count), visit_counts)
    visit_time = np.concatenate(
        [np.sort(rng.uniform(entry[i], dropout_time[i], n)) for i, n in enumerate(visit_counts)]
    )
    return Cohort(
        ids=np.arange(patient_count),
        time=time,
        status=np.arange(patient_count) % 3,
        covariates={"x": rng.normal(size=patient_count), "group": np.arange(patient_count) % 2.0},
        visit_patient=patient_index,
        visit_time=visit_time,
        measurements={
            "y": 1
            + rng.normal(size=patient_count)[patient_index]
            + rng.normal(size=len(patient_index))
            - visit_time / 3
        },
        causes=("transplant", "death"),
        entry=entry if delayed else None,
        dropout_time=dropout_time,
        dropout=dropout,
    )


class PatientModel:
    """One patient's densities as functions of the random effects u, of shape (effects, points)."""

    def __init__(self, cohort, index, values, options):
        self.values, self.options = values, options
        self.covariates = {name: column[index] for name, column in cohort.covariates.items()}
        self.random_names = [name[3:] for name in values if name.startswith("sd.")]

    def select_parameters(self, prefix):
        pairs = (
            (n.removeprefix(prefix), v) for n, v in self.values.items() if n.startswith(prefix)
        )
        return [(name, value) for name, value in pairs if "." not in name]

    def evaluate_column(self, name, t, functional=0):
        parts = name.split(":")
        time_term = next((part for part in parts if part in TIME_FUNCTIONS), "intercept")
        covariate_product = np.prod([self.covariates[p] for p in parts if p not in TIME_FUNCTIONS])
        return covariate_product * TIME_FUNCTIONS[time_term][functional](t)

    def compute_latent_marker(self, t, u, functional=0):
        fixed = sum(
            value * self.evaluate_column(name, t, functional)
            for name, value in self.select_parameters("marker.")
        )
        return fixed + sum(
            u[k] * self.evaluate_column(name, t, functional)
            for k, name in enumerate(self.random_names)
        )

    def compute_association(self, structure, t, u):
        centre = self.options.get("centre", 0)
        if structure.startswith("shared_"):
            return u[self.random_names.index(structure.removeprefix("shared_"))]
        if structure == "lagged":
            t = np.maximum(t - self.options["lag"], 0)
        functional = {"slope": 1, "area": 2}.get(structure, 0)
        return self.compute_latent_marker(t, u, functional) - centre * TIME_FUNCTIONS["intercept"][
            functional
        ](t)

    def evaluate_baseline_basis(self, name, t):
        name, _, stratum = name.rstrip("]").partition("[")
        if stratum and float(stratum) != self.covariates[self.options["strata"]]:
            return 0
        knots, t = self.options.get("knots", ()), np.maximum(t, self.options.get("flat_until", 0))
        if name.startswith("piece"):
            return sum(t > knot for knot in knots) == int(name[5:]) - 1
        if name.startswith("spline"):
            low, knot, high = np.log([knots[0], knots[int(name[6:])], knots[-1]])
            weight = (high - knot) / (high - low)
            cube = {k: np.maximum(np.log(t) - k, 0) ** 3 for k in (low, knot, high)}
            return (cube[knot] - weight * cube[low] - (1 - weight) * cube[high]) / (high - low) ** 3
        return {"intercept": 1, "time": t, "log_time": np.log(t)}[name]

    def compute_log_hazard(self, process, t, u):
        infix = "." if process == "event" else f".{process}."
        total = 0 * t + 0 * u[0]
        for name, value in self.select_parameters(f"baseline{infix}"):
            total = total + value * self.evaluate_baseline_basis(name, t)
        for name, value in self.select_parameters(f"hazard{infix}"):
            total = total + value * self.covariates[name]
        for name, value in self.select_parameters(f"assoc{infix}"):
            structure, _, modifier = name.partition(":")
            total = total + value * self.compute_association(structure, t, u) * self.covariates.get(
                modifier, 1
            )
        return total

    def integrate_hazard(self, process, start, end, u):
        lag = self.options.get("lag", 0)
        break_points = {start, end, 2, lag, lag + 2, *self.options.get("knots", ())}
        break_points |= {self.options.get("flat_until", 0) * 10**power for power in range(3)}
        nodes, weights = np.polynomial.legendre.leggauss(20)
        s, total = (nodes + 1) / 2, 0 * u[0]
        for low, high in pairwise(sorted(point for point in break_points if start <= point <= end)):
            t = low + (high - low) * s[:, None] ** 4
            total += (
                (high - low) * 2 * s**3 * weights @ np.exp(self.compute_log_hazard(process, t, u))
            )
        return total


def compute_log_likelihood(cohort, values, node_count=41, **options):
    """Integrate over the random effects by the trapezoid rule, which converges exponentially."""
    random_names = [name[3:] for name in values if name.startswith("sd.")]
    sd, correlation = (
        np.array([values[f"sd.{name}"] for name in random_names]),
        np.eye(len(random_names)),
    )
    for (i, first), (j, second) in combinations(enumerate(random_names), 2):
        correlation[i, j] = correlation[j, i] = values[f"corr.{first}.{second}"]
    precision = np.linalg.inv(correlation * np.outer(sd, sd))
    axis_nodes = np.linspace(-8, 8, node_count)
    grid = np.array(list(product(axis_nodes, repeat=len(random_names)))).T
    y, sigma = next(iter(cohort.measurements.values())), values["sigma"]
    causes = cohort.causes if options.get("competing") else ["event"]

    def compute_log_expectation(log_density, centre, hessian):
        cholesky = np.linalg.cholesky(np.linalg.inv(hessian))
        u = centre[:, None] + cholesky @ grid
        log_prior = -(u * (precision @ u)).sum(axis=0) / 2 + np.linalg.slogdet(precision)[1] / 2
        log_cell_volume = np.log(
            cholesky.diagonal() * (axis_nodes[1] - axis_nodes[0]) / np.sqrt(2 * np.pi)
        ).sum()
        return logsumexp(log_density(u) + log_prior) + log_cell_volume

    def compute_contribution(index):
        patient, is_patient_row = (
            PatientModel(cohort, index, values, options),
            cohort.visit_patient == index,
        )
        times, end, status = (
            cohort.visit_time[is_patient_row],
            cohort.time[index],
            cohort.status[index],
        )
        entry = 0.0 if cohort.entry is None else cohort.entry[index]

        def compute_log_survival(u, end_time=entry):
            return -sum(patient.integrate_hazard(cause, 0.0, end_time, u) for cause in causes)

        def compute_log_density(u):
            errors = (
                y[is_patient_row, None] - patient.compute_latent_marker(times[:, None], u)
            ) / sigma
            total = -(errors**2 / 2 + np.log(sigma * np.sqrt(2 * np.pi))).sum(axis=0)
            total += compute_log_survival(u, end)
            if status:
                total += patient.compute_log_hazard(causes[min(status, len(causes)) - 1], end, u)
            if options.get("dropout"):
                dropout_time = cohort.dropout_time[index]
                total -= patient.integrate_hazard("dropout", entry, dropout_time, u)
                total += cohort.dropout[index] * patient.compute_log_hazard(
                    "dropout", dropout_time, u
                )
            if options.get("visits"):
                total -= patient.integrate_hazard("visits", entry, cohort.dropout_time[index], u)
                total += patient.compute_log_hazard("visits", times[times > entry, None], u).sum(
                    axis=0
                )
            return total

        z = np.array([patient.evaluate_column(name, times) for name in random_names]) / sigma
        hessian = precision + z @ z.T
        residual = (
            y[is_patient_row] - patient.compute_latent_marker(times, np.zeros(len(random_names)))
        ) / sigma
        log_marginal = compute_log_expectation(
            compute_log_density, np.linalg.solve(hessian, z @ residual), hessian
        )
        return log_marginal - (
            compute_log_expectation(compute_log_survival, 0 * sd, precision) if entry else 0.0
        )

    return sum(map(compute_contribution, range(len(cohort))))
