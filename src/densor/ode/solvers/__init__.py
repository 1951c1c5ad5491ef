"""The methods: each is data over a small stepper, and knows nothing of loops, saving or derivatives."""
