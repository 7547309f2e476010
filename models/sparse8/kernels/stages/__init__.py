"""What comes before and after a multiply: quantize, lay out the panel, finish the output."""
