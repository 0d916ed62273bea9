# yaml-language-server: $schema=../../schemas/project.schema.json
version: "1.0"
model: HuggingFaceTB/SmolLM2-135M-Instruct
calibration: data/calibration.txt
evaluation: data/evaluation.txt
gpu_device: cpu
target: onnxruntime
