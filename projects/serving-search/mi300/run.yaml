# yaml-language-server: $schema=../../../schemas/run.schema.json
version: "1.0"

steps:
  - mixed_precision_search:
      hardware: mi300
      eval_metric: ppl
      max_drop: 0.02
      # The sample text is short: eight windows are judged, and the next four calibrate.
      sequence_length: 128
      limit: 8
      calibration_windows: 4

evaluate:
  - target_model: OUTPUT_MODEL
    metrics: [PERPLEXITY, KLD]
    sequence_length: 128
    num_samples: 4
