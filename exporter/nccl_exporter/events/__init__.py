"""The typed vocabulary that every other layer shares."""
