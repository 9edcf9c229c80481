"""ONNX's own cases: each gives the right answer or a refusal, after a JSON round trip."""

from collections import Counter

from tests.interop.onnx_import import node_cases
from tests.interop.onnx_import.node_cases import (
    COMMON,
    cases,
    is_ordinary,
    operator_of,
    run,
    verdicts,
)

# Two of its 192 float16 values are out by 0.12%, where 0.1% is allowed: the expected ones come from
# a softmax that rounds to float16 at every step, and ours works in float32.
ROUNDED_AT_EVERY_STEP = {"test_attention_4d_causal_fp16_expanded"}


def outcomes(chosen, **how):
    counts = Counter()
    for case in chosen:
        try:
            counts[run(case, **how)] += 1
        except Exception as error:
            error.add_note(f"in {case.name}")
            raise
    return counts


def test_cases_of_one_node():
    assert {verdict for counts in verdicts().values() for verdict in counts} == {
        "passed",
        "refused",
    }
    passed, count = node_cases.totals(COMMON)
    assert count == 821
    assert passed >= 807
    assert node_cases.totals(verdicts())[0] >= 1305
    is_current = node_cases.DOCS.read_text("utf-8") == node_cases.page_with_table()
    assert is_current, "run `python -m tests.interop.onnx_import.node_cases`"


def test_the_same_cases_with_their_weights_and_settings_stored():
    chosen = [c for c in cases() if operator_of(c) and is_ordinary(c) and c.model.graph.input[1:]]
    assert outcomes(chosen, constants=True)["passed"] >= 835


def test_cases_that_spell_an_operator_out():
    chosen = [c for c in cases() if not operator_of(c) and is_ordinary(c)]
    assert outcomes(c for c in chosen if c.name not in ROUNDED_AT_EVERY_STEP)["passed"] >= 546


def test_cases_of_other_types():
    """bfloat16 is supported. Strings, sequences and types of 8 bits or fewer are refused."""
    assert outcomes(case for case in cases() if not is_ordinary(case))["passed"] >= 35
