"""torch and ONNX Runtime behind one small interface."""
