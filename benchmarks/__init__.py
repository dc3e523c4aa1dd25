"""Timings of generated workloads through the interfaces that users call. See docs/performance.md."""
