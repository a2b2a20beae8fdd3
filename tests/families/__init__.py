"""All that the tests know of each model family: MODEL_TYPE.py in this folder defines its FAMILY.

Adding such a file puts a family through every test that runs over FAMILIES or one of the lists
below. Nothing here imports torch, since the golden check runs without it.
"""

import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tests.families._family import Family

FAMILIES: dict[str, Family] = {
    file.stem: importlib.import_module(f"{__name__}.{file.stem}").FAMILY
    for file in sorted(Path(__file__).parent.glob("[a-z]*.py"))
}
MOE_FAMILIES = [name for name, family in FAMILIES.items() if family.has_moe]
DENSE_FAMILIES = [name for name in FAMILIES if name not in MOE_FAMILIES]
QK_NORM_FAMILIES = [name for name, family in FAMILIES.items() if family.has_qk_norm]
SHARED_KEY_FAMILIES = [name for name, family in FAMILIES.items() if family.heads_share_a_key]
INDEXER_FAMILIES = [name for name, family in FAMILIES.items() if family.has_indexer]
MTP_FAMILIES = [name for name, family in FAMILIES.items() if family.mtp_layout]


def and_the_rest(
    cases: Sequence[tuple[Any, ...]], *values: Any, among: Iterable[str] = FAMILIES
) -> list[tuple[Any, ...]]:
    """Test cases that begin with a family, and one with `values` for each family that has none."""
    named = {case[0] for case in cases}
    return [*cases, *((name, *values) for name in among if name not in named)]
