"""Measurements that show whether an encoder is learning."""
