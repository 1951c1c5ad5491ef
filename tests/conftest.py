import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(params=["cpu", "xla"])
def backend(request):
    with jax.default_device(jax.devices("cpu")[0] if request.param == "cpu" else None):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
