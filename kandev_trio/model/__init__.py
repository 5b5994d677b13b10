"""Frozen values and pure rules: events, requests, and every transition of a session.

It does no I/O, and imports no other package of ours.
"""
