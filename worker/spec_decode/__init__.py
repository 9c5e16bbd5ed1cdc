"""Draft tokens that are proposed on the device."""
