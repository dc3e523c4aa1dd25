"""Model-independent data structures and kernels: sparse rows, id tables, batches and top-k selection."""
