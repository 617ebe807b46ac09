"""The engine: steppers, events and the one driver. It knows nothing about any model."""
