"""Testing a team as one tests code: cases in YAML, run through the production loader and loop."""

from retinue.evals.cases import Case, find_cases, read_cases
from retinue.evals.trials import Trial, run_cases

__all__ = ["Case", "Trial", "find_cases", "read_cases", "run_cases"]
