"""advanced_quantize's exports in real vLLM: its perplexity against the one in np's report."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import harness

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW_TOKENS = 512


def served_perplexity(folder: Path, text: Path, windows: int) -> float:
    """By vLLM's own API and tokenizer, with nothing of np's."""
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    from vllm import LLM, SamplingParams

    engine = LLM(str(folder), enforce_eager=True, max_model_len=WINDOW_TOKENS + 1, kv_cache_memory_bytes=2**28)
    tokens = engine.get_tokenizer().encode(text.read_text(encoding="utf-8"), add_special_tokens=False)
    rows = [tokens[at * WINDOW_TOKENS : (at + 1) * WINDOW_TOKENS] for at in range(windows)]
    asked = SamplingParams(max_tokens=1, prompt_logprobs=0)
    answers = engine.generate([{"prompt_token_ids": row} for row in rows], asked, use_tqdm=False)
    scores = [
        place[token].logprob
        for row, answer in zip(rows, answers, strict=True)
        for place, token in zip(answer.prompt_logprobs[1:], row[1:], strict=True)
    ]
    return math.exp(-sum(scores) / len(scores))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--schemes", nargs="+", default=["W4-A16", "W8-A8_dynamic"])
    parser.add_argument("--algorithm", default="RTN")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--serve", type=Path, help="print the perplexity of this checkpoint alone")
    arguments = parser.parse_args()
    text = (arguments.data / "wikitext2" / "test.txt").resolve()
    if arguments.serve:
        print(json.dumps(served_perplexity(arguments.serve, text, arguments.windows)))
        return
    rows = []
    for scheme in arguments.schemes:
        steps = f"steps: [advanced_quantize: {{algorithm: {arguments.algorithm}, scheme: {scheme}}}]"
        run_yaml = f"{steps}\nevaluate: [{{source_model: OUTPUT_MODEL, metrics: [PERPLEXITY]}}]"
        folder = harness.create_experiment(
            arguments.work, f"served-{scheme}", MODEL, text.with_name("calibration.txt"), run_yaml
        )
        windows = (f"evaluate[0].num_samples={arguments.windows}", f"evaluate[0].sequence_length={WINDOW_TOKENS}")
        report = harness.run_experiment(folder, "target=vllm", f"evaluation={text}", *windows)
        reported = report["evaluate"][0]["metrics"][0]["value"]
        fresh = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--serve", harness.export(folder, scheme).parent]
        served = float(subprocess.run(fresh, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])
        rows.append((scheme, f"{reported:.2f}", f"{served:.2f}", f"{served / reported - 1:+.2%}"))
    harness.print_table(("Scheme", "np's perplexity", "vLLM's", "Difference"), rows)


if __name__ == "__main__":
    main()
