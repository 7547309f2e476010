"""What uploads, promotions and downloads need beside the registry."""
