import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # The tests themselves run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Its pool would outlive the test.
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")  # If there is a cache.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # For a mesh. Other tests use the first.

import contextlib
import signal
import threading
import time

import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# A shell starts a background job with SIGINT ignored, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
pytest.register_assert_rewrite("fit_cases")
collect_ignore = [
    f"backend/{name}" for name in ("tensorflow", "jax", "torch") if name != keras.config.backend()
]
if keras.config.backend() == "tensorflow":  # For two replicas. Later would be too late.
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

settings.register_profile(
    "seeded",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


class Clock:
    """Stands still, unless it is told that time has passed."""

    def __init__(self):
        self.now, self.tick = 1000.0, 0

    def read(self):
        self.now += self.tick
        return self.now

    @contextlib.contextmanager
    def racing(self, races):
        """Makes everything that is timed take a minute."""
        self.tick = 60 * races
        try:
            yield
        finally:
            self.tick = 0

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "monotonic", clock.read)
    return clock


@pytest.fixture(autouse=True)
def clean_slate():
    """Every test also checks that no thread of the loop is left, however the run ended."""
    keras.utils.set_random_seed(0)
    before = set(threading.enumerate())
    yield
    keras.config.set_dtype_policy("float32")
    np.random.set_bit_generator(np.random.MT19937())
    left = [thread for thread in set(threading.enumerate()) - before if not thread.daemon]
    for thread in left:
        thread.join(2)  # Grain tells its threads to end, but does not wait for them.
    assert [thread.name for thread in left if thread.is_alive()] == []
