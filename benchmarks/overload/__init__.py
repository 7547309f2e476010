"""What a server keeps up under too many clients and too many models."""
