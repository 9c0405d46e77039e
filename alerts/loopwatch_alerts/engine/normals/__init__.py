"""Learns what each service's runs usually cost."""
