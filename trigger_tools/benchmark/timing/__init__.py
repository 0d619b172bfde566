"""The contenders of the speed suite and the device check. Each imports only what it needs, since memory counts."""
