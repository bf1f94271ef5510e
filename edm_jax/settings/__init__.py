"""The edge, where settings become values. Nothing below it reads a ConfigDict."""
