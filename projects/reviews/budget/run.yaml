# yaml-language-server: $schema=../../../schemas/run.schema.json
version: "1.0"

steps:
  - graph_optimize:
  - graph_quantize:
      scheme: W8-A8
      automatic_mixed_precision: GREEDY  # its budget is in run.detail.yaml

profile: [INPUT_MODEL, OUTPUT_MODEL]

evaluate:
  - target_model: OUTPUT_MODEL
    metrics: [SNR, ACCURACY]
