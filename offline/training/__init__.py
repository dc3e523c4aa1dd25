"""Model training: the pipeline, and the collaborative, content, cold-item and blend stages that it runs."""
