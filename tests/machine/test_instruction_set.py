import pytest

from np_cli.machine.instruction_set import required_instruction_set


@pytest.mark.parametrize(
    ("parts", "safe_on"),
    [([], ("AVX2", "VNNI", "ARM")), (["AVX2"], ("AVX2", "VNNI", "ARM")), (["VNNI", "AVX2"], ("VNNI", "ARM"))],
)
def test_one_part_with_full_range_weights_rules_out_older_x86(parts, safe_on):
    assert required_instruction_set(parts).safe_on == safe_on
