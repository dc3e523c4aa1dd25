"""The Redis transport: connections, pipelines and failover for standalone, Cluster and Sentinel."""
