"""The two listeners: the data plane and the admin app."""
