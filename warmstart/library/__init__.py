"""The public Python API, which `import warmstart` exposes."""
