"""Maximum input sizes. A larger input is rejected before any computation."""

from simstudy.core.errors import InputError

MAX_PATIENTS = 1_000_000
MAX_VISITS = 50_000_000
MAX_FILE_BYTES = 2_000_000_000
MAX_WORKBOOK_CELLS = 50_000_000
MAX_SCENARIOS = 10_000
MAX_REPLICATES = 10_000_000
MAX_FITS = 100_000_000
MAX_JOBS = 1024
MAX_STUDY_BYTES = 1_000_000
MAX_STUDY_DEPTH = 20
MAX_RANDOM_EFFECTS = 30
MAX_QUADRATURE_DIMENSIONS = 12
MAX_JOINT_PARAMETERS = 800
MAX_DESIGN_COLUMNS = 200
MAX_FORMULA_CHARACTERS = 2_000


def check_limit(limit: int, count: float, unit: str, remedy: str) -> None:
    """Raise `InputError` if `count`, a number of `unit`, exceeds `limit`."""
    if count > limit:
        raise InputError(f"{count:,.0f} {unit} is past the limit of {limit:,}. {remedy}")
