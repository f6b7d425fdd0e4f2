"""The program inside the test kit, which scripts/test-kit packs. It needs nothing beyond the standard library."""
