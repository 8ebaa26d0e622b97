"""Running blocks of steps on TensorFlow."""
