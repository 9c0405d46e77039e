"""What the adapters, such as `loopwatch.autogen`, must know of each framework."""
