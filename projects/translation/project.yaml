# yaml-language-server: $schema=../../schemas/project.schema.json
version: "1.0"
model: google-t5/t5-small
calibration: data/calibration.txt
evaluation: data/evaluation.txt
gpu_device: cpu
target: onnxruntime
