# yaml-language-server: $schema=../../../schemas/run.schema.json
version: "1.0"

steps:
  - graph_optimize:
  - graph_quantize:
      scheme: W8-A8  # Available: W8-A8, W8-A8_dynamic, W4-A8_dynamic

profile: [INPUT_MODEL, OUTPUT_MODEL]

evaluate:
  - target_model: OUTPUT_MODEL
    metrics: [SNR, AGREEMENT, ACCURACY]
    require:
      ACCURACY: {max_drop: 0.03}  # one review of the 96 is about 1%
