"""State that workers share through Redis: versions, leases, offsets and data loss detection."""
