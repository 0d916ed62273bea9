import random

import pytest

from np_cli.report.cards import Tone, verdict_cards
from np_cli.report.documents import render_csv, render_markdown
from np_cli.report.model import Report
from np_cli.report.page import render_page
from tests.report.edits import stored


@pytest.mark.parametrize(
    ("name", "source", "value", "interval", "figure", "words"),
    [
        ("TOP1_ACCURACY", 0.9, 0.85, (-0.07, -0.03), "-5.00 points", "Measurably worse."),
        ("TOP1_ACCURACY", 0.9, 0.895, (-0.02, 0.01), "-0.50 points", "No clear change."),
        ("PERPLEXITY", 20, 21.5, (1, 2), "+1.5", "Measurably worse."),
        ("PERPLEXITY", 20, 18.5, (-2, -1), "-1.5", "Measurably better."),
    ],
)
def test_a_change_is_read_in_the_metrics_own_direction(graphs, name, source, value, interval, figure, words):
    fields = stored(graphs["int8"])
    measured = {"name": name, "source_value": source, "value": value, "difference_interval": interval}
    fields["evaluate"][0]["metrics"][1] |= measured
    card = verdict_cards(Report.model_validate(fields))[-1]
    assert card.figure.replace("\N{MINUS SIGN}", "-") == figure and card.note.endswith(words)


@pytest.mark.parametrize(
    ("median", "p90", "emulated", "tone"),
    [(5, 6, False, Tone.GOOD), (9, 11, False, Tone.PLAIN), (20, 21, False, Tone.BAD), (5, 6, True, Tone.ABSENT)],
)
def test_a_speed_is_claimed_only_if_it_is_real_and_clear_of_the_noise(graphs, median, p90, emulated, tone):
    fields = stored(graphs["int8"])
    before, after = fields["profile"]
    before["latency_ms"] |= {"median": 10, "p90": 12}
    after |= {"latency_ms": {"median": median, "mean": median, "p90": p90}, "emulated": emulated}
    assert verdict_cards(Report.model_validate(fields))[0].tone is tone


@pytest.mark.parametrize("name", ["int8", "sweep"])
def test_no_value_of_a_metric_or_a_layer_stops_a_run_from_writing_its_page(graphs, name):
    generator, odd = random.Random(0), [0.0, 1.0, -200.0, 1e30, 1e-30, float("inf"), float("nan")]
    for _ in range(4):
        fields = stored(graphs[name])
        for run in fields["trials"] or [fields]:
            for metric in (metric for entry in run["evaluate"] for metric in entry["metrics"]):
                metric |= {key: generator.choice([*odd, None]) for key in ("value", "source_value")}
                metric["difference_interval"] = sorted(generator.choices(odd, k=2))
            for layer in run["steps"][-1]["summary"].get("layers", ()):
                layer["output_snr_db"] = generator.choice(odd)
        report = Report.model_validate(fields)
        assert render_page(report).rstrip().endswith("</html>")
        assert "nan" not in render_csv(report).split(",")
        assert render_markdown(report).startswith("# tiny/")


def test_a_ruined_result_shows_no_gain_as_good_even_with_no_evaluation(graphs):
    fields = stored(graphs["int8"]) | {"evaluate": [], "profile": []}
    assert verdict_cards(Report.model_validate(fields))[1].tone is Tone.GOOD
    fields["steps"][-1]["ruined"] = ["Output 'logits' is ruined."]
    _, size, accuracy = verdict_cards(Report.model_validate(fields))
    assert (size.tone, accuracy.figure, accuracy.tone) == (Tone.PLAIN, "Ruined", Tone.BAD)
