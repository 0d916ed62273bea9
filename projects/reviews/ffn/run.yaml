# yaml-language-server: $schema=../../../schemas/run.schema.json
version: "1.0"

# Literal Q/DQ pairs for an NPU's compiler. ONNX Runtime only checks them, so nothing is timed.
steps:
  - ffn_quantize:
      residual: auto  # Available: auto, bf16, int16, fp32, keep

evaluate:
  - target_model: OUTPUT_MODEL
    metrics: [SNR, AGREEMENT, ACCURACY]
    require:
      ACCURACY: {max_drop: 0.03}
