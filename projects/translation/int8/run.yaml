# yaml-language-server: $schema=../../../schemas/run.schema.json
version: "1.0"

steps:
  - graph_optimize:
  - graph_quantize:
      scheme: W8-A8  # Available: W8-A8, W8-A8_dynamic, W4-A8_dynamic, W8-A16, W4-A16

profile: [INPUT_MODEL, OUTPUT_MODEL]

evaluate:
  - target_model: OUTPUT_MODEL
    metrics: [AGREEMENT, KLD, TEXT_AGREEMENT, WORD_AGREEMENT]
    require:
      AGREEMENT: 0.95  # of tokens, when led along the float model's translation
