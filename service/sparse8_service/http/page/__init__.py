"""The page at `/`: what the server holds, for a person with a browser."""
