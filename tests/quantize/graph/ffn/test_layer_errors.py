from np_cli.progress import silent
from np_cli.quantize.graph.ffn.layer_errors import layer_rows
from np_cli.quantize.graph.ffn.settings import FfnPrecision
from tests.quantize.graph.ffn.harness import convert, encoder


def test_the_error_starts_at_the_first_layer_that_was_converted(tmp_path):
    source, samples = encoder(tmp_path)
    result = convert(source, samples, layer_filter="up1", precision=FfnPrecision.BF16, activations=False).path
    rows = layer_rows(source, result, samples, "cpu", silent)
    first = [row.name for row in rows].index("up1")
    assert [row.precision for row in rows] == ["fp32"] * first + ["bf16"] + ["fp32"] * (len(rows) - first - 1)
    assert all(row.output_snr_db > 100 for row in rows[:first])
    assert 50 < rows[first].output_snr_db < 62  # bf16 keeps 8 bits, at 6 dB each, and rounding halves the step
