"""The tables of alerts, deliveries, silences and the engine's notes."""
