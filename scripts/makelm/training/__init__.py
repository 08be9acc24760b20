"""The one training loop, with its engines, optimizers, schedules and objectives."""
