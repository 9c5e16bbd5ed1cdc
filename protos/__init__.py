"""What travels between processes. After editing a `.proto` file, run `make protos`."""
