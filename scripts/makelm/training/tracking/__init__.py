"""Sends training's curves to TensorBoard, W&B or OpenTelemetry, from processes of their own."""
