"""Internal: small helpers that know nothing of the rest. Any process may use them."""
