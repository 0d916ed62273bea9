# yaml-language-server: $schema=../../../schemas/run.schema.json
version: "1.0"

# Rewrites alone: the model stays in float, and its outputs differ only by rounding.
steps:
  - graph_optimize:

profile: [INPUT_MODEL, OUTPUT_MODEL]

evaluate:
  - target_model: OUTPUT_MODEL
    metrics: [SNR, AGREEMENT]
    require:
      SNR: 80
