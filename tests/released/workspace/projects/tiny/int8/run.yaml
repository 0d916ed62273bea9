version: "1.0"
steps:
  - graph_optimize:
  - graph_quantize:
      scheme: W8-A8
profile: [INPUT_MODEL, OUTPUT_MODEL]
evaluate:
  - target_model: OUTPUT_MODEL
    metrics: [SNR, TOP1_ACCURACY]
    require: {TOP1_ACCURACY: {max_drop: 0.1}}
