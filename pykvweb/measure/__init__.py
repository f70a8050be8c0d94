"""Measurements that run on the device itself, in a tab or natively."""
