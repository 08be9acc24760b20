"""What a plan will cost: tokens, device-hours and disk."""
