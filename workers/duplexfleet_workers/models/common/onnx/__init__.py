"""Running a checkpoint on ONNX Runtime: writing its graph, caching that, and opening it."""
