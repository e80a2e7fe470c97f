"""`/v1/realtime/video`: a generated video, and the interactions that steer it."""
