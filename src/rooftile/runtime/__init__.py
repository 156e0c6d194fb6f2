"""What every back end and every launch shares: devices, arrays, settings and the store."""
