"""The public models that the graph benchmarks measure, each with its data, its metric and the peer's settings."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks import derived
from benchmarks.peers import NNCF, NNCF_TRANSFORMER
from np_cli.measure.metrics import Metric

DYNAMIC = ("dynamic", "dynamic, tuned")
STATIC = ("static", "static, tuned", "static, tuned, 7-bit")


@dataclass(frozen=True)
class Subject:
    title: str
    model: str
    metric: Metric
    calibration: str = ""  # inside the data folder
    evaluation: str = ""
    derive: Callable[[Path, Path], derived.Sets] | None = None  # in place of those two
    peers: tuple[str, ...] = DYNAMIC
    limit: int = 1000  # evaluation samples

    @property
    def nncf(self) -> str:
        return NNCF if self.peers == STATIC else NNCF_TRANSFORMER

    def inputs(self, data: Path, work: Path) -> tuple[object, derived.Sets]:
        """The model as np is given it, and the two data sets."""
        if self.model != derived.WHISPER:
            return self.model, self.sets(data, work)
        (folder := work.resolve() / "whisper").mkdir(parents=True, exist_ok=True)
        return derived.whisper_encoder(data, folder)

    def sets(self, data: Path, work: Path) -> derived.Sets:
        if self.derive is None:
            return data / self.calibration, data / self.evaluation
        (folder := work.resolve() / self.derive.__name__).mkdir(parents=True, exist_ok=True)
        return self.derive(data, folder)


_IMAGES = "imagenet/calibration", "imagenet/test"
_SST2 = "sst2/calibration.tsv", "sst2/test.tsv"
_EVERY = (*DYNAMIC, STATIC[0], STATIC[2])
SUBJECTS = {
    "distilbert": Subject(
        "DistilBERT SST-2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        Metric.ACCURACY,
        *_SST2,
        peers=_EVERY,
    ),
    "squad": Subject(
        "DistilBERT SQuAD", "distilbert/distilbert-base-cased-distilled-squad", Metric.F1, derive=derived.questions
    ),
    "ner": Subject("BERT-base NER", "dslim/bert-base-NER", Metric.AGREEMENT, derive=derived.sentences),
    "roberta": Subject("RoBERTa-base", "FacebookAI/roberta-base", Metric.ACCURACY, derive=derived.sentences, limit=100),
    "albert": Subject("ALBERT-base", "albert/albert-base-v2", Metric.AGREEMENT, derive=derived.sentences, limit=100),
    "modernbert": Subject(
        "ModernBERT-base", "answerdotai/ModernBERT-base", Metric.ACCURACY, derive=derived.sentences, limit=100
    ),
    "mpnet": Subject("MPNet-base", "sentence-transformers/all-mpnet-base-v2", Metric.NDCG_10, derive=derived.retrieval),
    "xenova": Subject("MiniLM-L6, Xenova's ONNX", "Xenova/all-MiniLM-L6-v2", Metric.NDCG_10, derive=derived.retrieval),
    "reranker": Subject(
        "MiniLM-L6 reranker", "cross-encoder/ms-marco-MiniLM-L6-v2", Metric.ACCURACY, derive=derived.pairs
    ),
    "vit": Subject("ViT-base", "google/vit-base-patch16-224", Metric.TOP1_ACCURACY, *_IMAGES, peers=_EVERY),
    "swin": Subject("Swin-tiny", "microsoft/swin-tiny-patch4-window7-224", Metric.TOP1_ACCURACY, *_IMAGES, limit=200),
    "dinov2": Subject("DINOv2-small", "facebook/dinov2-small", Metric.OVERLAP_10, *_IMAGES, limit=100),
    "resnet": Subject("ResNet-50", "microsoft/resnet-50", Metric.TOP1_ACCURACY, *_IMAGES, peers=STATIC),
    "wav2vec2": Subject("wav2vec 2.0 base", "facebook/wav2vec2-base-960h", Metric.WER, derive=derived.speech),
    "whisper": Subject("Whisper-tiny's encoder", derived.WHISPER, Metric.COSINE),
}
