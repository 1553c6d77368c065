"""Internal: the rings in device memory and their drain, in whichever process owns them."""
