"""The argument of `Generator.truth`: parameter names that also identify their estimator."""

from collections.abc import Iterable


class FittedParameters(list[str]):
    """The parameter names of one fit, and the estimator that produced it.

    True values depend on options that names do not show: the response, centre, lag and knots.
    They are attached to the names, so a generator that delegates to a built-in one forwards them.
    """

    def __init__(self, names: Iterable[str], estimator: object) -> None:
        super().__init__(names)
        self.estimator = estimator
