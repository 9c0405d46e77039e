"""What makes two values, ids or calls the same: hashes, seals, call ids and linking."""
