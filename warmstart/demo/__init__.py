"""The parts of `warmstart demo`: private servers, a worker process and the guided tour."""
