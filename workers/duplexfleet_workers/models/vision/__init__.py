"""The `vision` kind: it watches windows of video, answers questions, and speaks up by itself."""
