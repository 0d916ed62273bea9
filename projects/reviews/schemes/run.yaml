# yaml-language-server: $schema=../../../schemas/run.schema.json
version: "1.0"

steps:
  - graph_optimize:
  - graph_quantize:

profile: [INPUT_MODEL, OUTPUT_MODEL]

evaluate:
  - target_model: OUTPUT_MODEL
    metrics: [SNR, ACCURACY]
    require:
      ACCURACY: {max_drop: 0.03}  # a trial that misses this is left off the Pareto front

# The export and graph_optimize run once, and are shared with ../int8. Then: np export --trial N --output PATH
sweep:
  graph_quantize[0].scheme: [W8-A8, W8-A8_dynamic, W4-A8_dynamic]
