"""The steps of weight packing that several layouts share."""
