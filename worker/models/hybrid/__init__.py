"""Families in which most layers keep a recurrent state instead of keys and values."""
