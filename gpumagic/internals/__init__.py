"""Every private PyTorch and CPython call, each behind a small function that gives its reason.

Private names are looked up when called, not when imported. Where one is missing, the call raises an ordinary
exception, and the caller's `Gaps.guard` turns that into a line in the report.
"""
