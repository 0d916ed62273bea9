"""What a figure means in plain words, and the thresholds past which a model is ruined. Nothing heavy is imported."""

RUINED_BELOW_DB = 10.0  # the error is then a third of the signal
RUINED_CHANNEL_BELOW_DB = 1.0  # nothing of the channel is left
RUINED_ABOVE_KLD = 0.5  # nats a token; a language model's perplexity is then up by about two thirds
RUINED_BELOW_AGREEMENT = 0.8  # of tokens or class ids; a text of ten tokens then almost never comes out the same

_SNR_GRADES = (
    (60.0, "the same but for rounding"),
    (30.0, "very good: predictions seldom change"),
    (20.0, "good: a few close predictions change"),
    (RUINED_BELOW_DB, "poor: expect a loss of accuracy"),
)
_KLD_GRADES = (
    (1e-4, "the same but for rounding"),
    (0.02, "very good: hard to tell from the source"),
    (0.1, "good: a small loss of quality"),
    (RUINED_ABOVE_KLD, "poor: expect a clear loss of quality"),
)


def describe_snr(decibels: float) -> str:
    return next((words for least, words in _SNR_GRADES if decibels >= least), "ruined")


def describe_kld(nats: float) -> str:
    """The grade of a KLD between two language models' next-token predictions."""
    return next((words for most, words in _KLD_GRADES if nats <= most), "ruined")
