"""Users in Redis: histories, the activity index, linked ids, erasures and scans."""
