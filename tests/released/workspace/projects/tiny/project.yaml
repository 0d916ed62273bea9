version: "1.0"
model: ../../model.onnx
calibration: ../../calibration.npz
evaluation: ../../evaluation.npz
gpu_device: cpu
