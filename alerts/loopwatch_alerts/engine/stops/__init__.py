"""Stop, pause and budget orders for guards."""
