"""The name under which tests/test_gpu_lowering.py imports the device loop."""

from densor.train.device_loop import DeviceLoop as Steps  # noqa: F401
