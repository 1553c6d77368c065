"""A process's rank, by the variables that its launcher sets."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

# As torchrun, Open MPI, MPICH and Slurm set them. The innermost launcher comes first.
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_WORLD_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def _first_number(names: Iterable[str], variables: Mapping[str, str]) -> int | None:
    values = (variables.get(name, "") for name in names)
    return next((int(value) for value in values if re.fullmatch("[0-9]{1,9}", value)), None)


def read_rank(variables: Mapping[str, str]) -> int | None:
    return _first_number(_RANKS, variables)


def count_ranks(variables: Mapping[str, str]) -> int:
    return _first_number(_WORLD_SIZES, variables) or 1
