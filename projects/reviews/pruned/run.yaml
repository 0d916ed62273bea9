# yaml-language-server: $schema=../../../schemas/run.schema.json
version: "1.0"

steps:
  - graph_optimize:
  - graph_prune:
      keep: 0.7  # of the multiply-adds; with more than this project's 32 calibration reviews, less can stay
  - graph_quantize:
      scheme: W8-A8

profile: [INPUT_MODEL, OUTPUT_MODEL]

evaluate:
  - target_model: OUTPUT_MODEL
    metrics: [SNR, AGREEMENT, ACCURACY]
    require:
      AGREEMENT: 0.95
